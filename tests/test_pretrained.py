"""Asking for a pretrained agent or an extra away from the repository says how to get it."""

import json
from pathlib import Path

import pytest
from support import ROOT

import drl
from drl.core.extras import require_extra
from drl.storage import pretrained

PONG = "checkpoints/pretrained/pong.safetensors"


@pytest.fixture
def installed_from(tmp_path, monkeypatch):
    """Makes drl look installed from a wheel, with that text as the installer's record of its origin."""
    packages = tmp_path / "site-packages"
    (info := packages / "drl-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: drl\nVersion: 1.0\n")
    monkeypatch.syspath_prepend(packages)
    monkeypatch.setattr(pretrained, "_ABOVE_PACKAGE", packages)
    return (info / "direct_url.json").write_text


def refusal(path=PONG):
    with pytest.raises(drl.UserError, match="no policy at") as error:
        drl.load(path)
    return str(error.value)


def test_a_clone_gives_the_full_path_or_the_agents_that_it_has():
    assert refusal().endswith(f"is at {ROOT.resolve() / PONG}")
    assert "pong.safetensors, qbert.safetensors" in refusal("checkpoints/pretrained/png.safetensors")
    assert "pretrained" not in refusal("checkpoints/pong.safetensors")
    with pytest.raises(drl.UserError, match=r"init_from: .* That pretrained agent is at"):
        drl.train("pong", init_from=PONG)


def test_an_install_from_a_folder_points_back_to_it(installed_from):
    (file := Path("my clone", PONG).absolute()).parent.mkdir(parents=True)
    file.touch()
    installed_from(json.dumps({"url": file.parents[2].as_uri(), "dir_info": {}}))
    assert refusal().endswith(f"is at {file}")
    file.unlink()
    assert "from a clone of the repository" in refusal()


def test_an_install_from_git_gives_the_commands(installed_from):
    url = Path("drl.git").absolute().as_uri()
    installed_from(json.dumps({"url": url, "vcs_info": {"vcs": "git", "commit_id": "12ab"}}))
    assert refusal().splitlines()[1:] == [
        f"  git clone {url} drl-source",
        "  git -C drl-source checkout 12ab",
        f"Then use {Path('drl-source', PONG)}",
    ]


@pytest.mark.parametrize("record", [None, "damaged", "wheel"])
def test_any_other_install_names_the_folder_to_copy(installed_from, record):
    (wheel := Path("drl.whl").absolute()).touch()
    if record:
        installed_from("{" if record == "damaged" else json.dumps({"url": wheel.as_uri(), "archive_info": {}}))
    assert f"Copy the folder {Path(PONG).parent} from a clone" in refusal()


@pytest.mark.parametrize(
    ("record", "requirement"),
    [
        ({"url": "file:///src/drl", "dir_info": {}}, ".[video]"),
        ({"url": "file:///src/drl.whl", "archive_info": {}}, "drl[video] @ file:///src/drl.whl"),
        ({"url": "file:///src", "vcs_info": {"vcs": "git", "commit_id": "12ab"}}, "drl[video] @ git+file:///src@12ab"),
    ],
)
def test_a_missing_extra_is_to_be_installed_from_where_drl_came(installed_from, record, requirement):
    installed_from(json.dumps(record))
    with pytest.raises(drl.UserError, match="needs absent_package") as error:
        require_extra("video", "json", "absent_package")
    assert str(error.value).endswith(f'pip install "{requirement}"')
