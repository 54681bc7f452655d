"""torchrun, with its store listening on loopback only. By itself it listens on every interface.

    python loopback_torchrun.py PORT NODE_RANK TORCHRUN_ARGUMENTS...

With port 0 the system chooses one. Node 0 prints its port as the first line of its output.
"""

import os
import socket
import sys

from torch.distributed import TCPStore, run

LOOPBACK = "127.0.0.1"


def main(port: int, node_rank: int, arguments: list[str]) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    if node_rank == 0:
        listener = socket.create_server((LOOPBACK, port))
        port = listener.getsockname()[1]
        # torchrun's store is multi-tenant, so it takes over this one's server.
        _store = TCPStore(LOOPBACK, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
        print(port, flush=True)
    place = [f"--master-addr={LOOPBACK}", f"--local-addr={LOOPBACK}", f"--master-port={port}"]
    run.main([*place, f"--node-rank={node_rank}", *arguments])


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
