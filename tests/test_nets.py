import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from drl import nets
from drl.agents import DQN
from drl.core.records import Transitions
from drl.nets.encoders.impala import SpectralConv
from drl.nets.layers import Dense, PixelConv
from drl.nets.noise import Noise
from drl.ops.value_losses import squared_loss


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def nature_network(**options):
    return nets.QNetwork(nets.MLP(nets.ConvEncoder((4, 84, 84)), [512]), 6, **options)


def test_the_cnn_has_the_size_of_the_2015_paper():
    assert sum(parameter.numel() for parameter in nature_network().parameters()) == 1_687_206


@pytest.mark.parametrize("as_on_a_card", [False, True])
@pytest.mark.parametrize("shape", [(2, 4, 84, 84), (1, 1, 40, 48), (3, 3, 37, 42)])
def test_folded_pixels_give_the_ordinary_convolution(shape, as_on_a_card, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", as_on_a_card, raising=False)
    layer = PixelConv(shape[1], 5, 8, 4, 0, 1 / 255).to(memory_format=torch.channels_last)
    pixels = torch.randint(256, shape, dtype=torch.uint8)
    ours, plain = layer(pixels), functional.conv2d(pixels / 255, layer.weight, layer.bias, 4)
    torch.testing.assert_close(ours, plain)
    gradients = [torch.autograd.grad(output.square().mean(), layer.weight) for output in (ours, plain)]
    torch.testing.assert_close(*gradients)


def test_centred_filters_ignore_a_plain_background():
    layer, ball = PixelConv(4, 5, 8, 4, 0, 1 / 255, centred=True), torch.zeros(1, 4, 40, 40, dtype=torch.uint8)
    ball[0, 3, 20, 20] = 100
    torch.testing.assert_close(layer(ball + 87), layer(ball))
    assert not torch.allclose(layer(ball), layer(ball * 0))


def test_a_state_number_acts_as_its_one_hot_vector():
    layer, states = Dense(5, 3), torch.tensor([4, 0, 4])
    torch.testing.assert_close(layer(states), layer(functional.one_hot(states).float()))


def test_dueling_adds_the_value_to_centred_advantages():
    network = nets.QNetwork(nets.OneHot(1), 2, dueling=True, bias=False)
    network.head.weight.data = torch.tensor([[10.0], [1.0], [3.0]])
    assert network(torch.tensor([[0]])).tolist() == [[9, 11]]


def test_bfloat16_is_for_training_only():
    mixed, plain = nature_network(bfloat16=True), nature_network()
    plain.load_state_dict(mixed.state_dict())
    pixels = torch.randint(256, (2, 4, 84, 84), dtype=torch.uint8)
    assert mixed(pixels).dtype == torch.float32
    assert not torch.equal(mixed(pixels), plain(pixels))
    torch.testing.assert_close(mixed(pixels), plain(pixels), atol=2e-3, rtol=0)
    assert torch.equal(mixed.eval()(pixels), plain(pixels))


@pytest.mark.parametrize(("mix", "expected"), [(1.0, 8.0), (0.25, 2.0)])
def test_target_sync(mix, expected):
    online = nn.BatchNorm1d(1)
    target = nets.TargetNetwork(online, mix)
    address = target.network.bias.data_ptr()
    online.bias.data.fill_(8)
    online.running_mean.fill_(3)
    assert target.network.bias.item() == 0
    target.sync()
    assert (target.network.bias.item(), target.network.running_mean.item()) == (expected, 3)
    assert target.network.bias.data_ptr() == address


@pytest.mark.parametrize(("ours", "theirs"), [(nets.Adam, torch.optim.Adam), (nets.SGD, torch.optim.SGD)])
def test_optimisers_agree_with_pytorch(ours, theirs):
    network = nets.QNetwork(nets.ConvEncoder((2, 44, 44), (3, 4, 5)), 2)  # its weights are channels-last
    twin = copy.deepcopy(network)
    optimizer, reference = ours(network.parameters(), 0.5), theirs(twin.parameters(), 0.01)
    optimizer.set_learning_rate(0.01)
    for pixels in torch.randint(256, (4, 3, 2, 44, 44), dtype=torch.uint8):
        optimizer.step(optimizer.gradients(network(pixels).square().sum()))
        reference.zero_grad()
        twin(pixels).square().sum().backward()
        reference.step()
    torch.testing.assert_close(network.state_dict(), twin.state_dict())


def test_rmsprop_is_centred_with_epsilon_inside_the_root():
    weight = torch.zeros(1, requires_grad=True)
    nets.CentredRMSProp([weight], 0.1, eps=0.06).step([torch.tensor([2.0])])
    assert weight.item() == pytest.approx(-0.1 * 2 / (0.05 * 4 - 0.1**2 + 0.06) ** 0.5)


def test_uncentred_rmsprop_starts_its_mean_squares_at_one():
    weight = torch.zeros(1, requires_grad=True)
    nets.RMSProp([weight], 0.1, eps=0.07).step([torch.tensor([2.0])])
    assert weight.item() == pytest.approx(-0.1 * 2 / (0.99 + 0.01 * 4 + 0.07) ** 0.5)


def test_radam_agrees_with_pytorch_after_its_first_five_steps():
    ours, theirs = (torch.zeros(3, requires_grad=True) for _ in range(2))
    optimizer, reference = nets.RAdam([ours], 0.1), torch.optim.RAdam([theirs], 0.1)
    for step, gradient in enumerate(torch.linspace(-1, 2, 120).view(40, 3), 1):
        optimizer.step([gradient])
        theirs.grad = gradient
        reference.step()
        if step == 5:
            assert not ours.any()
            theirs.data.zero_()
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5)


def test_running_moments_equal_those_of_everything_seen():
    values = torch.from_numpy(np.random.default_rng(0).normal((1000, 0), (3, 1e-3), (500, 2)).astype(np.float32))
    moments = nets.RunningMoments((2,))
    for batch in values.split([1, 99, 7, 393]):
        moments.observe(batch)
    torch.testing.assert_close(moments.mean, values.mean(0))
    torch.testing.assert_close(moments.variance, values.var(0, correction=0), rtol=1e-4, atol=0)


def test_noisy_layers_add_factorised_noise_only_while_it_is_applied():
    network = nets.QNetwork(nets.Flatten([4]), 1, head_scale=0)
    nets.make_noisy(network, 0.5)
    noise, inputs = Noise(network), torch.tensor([[1.0, 1, 0, 0]])
    with noise.applied(torch.tensor([[2.0, 3, 5, 7, 7]])):
        assert network(inputs).item() == 0.25 * 2 * (3 + 5 + 1)
    assert network(inputs).item() == 0
    assert (noise.draw(20_000, np.random.default_rng(0)) ** 4).mean() == pytest.approx(1, abs=0.02)


def test_impala_pools_as_pytorch_does_and_its_spectral_norms_are_one():
    plain, pooled = (nets.ImpalaEncoder((4, 84, 60), width=2, spectral_norm=True, pool=pool).eval() for pool in (0, 6))
    pooled.load_state_dict(plain.state_dict())
    pixels = torch.randint(256, (2, 4, 84, 60), dtype=torch.uint8)
    expected = nn.functional.adaptive_max_pool2d(plain(pixels).view(2, 11, 8, 64).permute(0, 3, 1, 2), 6)
    assert torch.equal(pooled(pixels), expected.permute(0, 2, 3, 1).flatten(1))
    assert pooled.features == 6 * 6 * 64

    layer = SpectralConv(2, 3, 1, padding=0)
    layer.weight.data = torch.tensor([[5.0, 1], [0, 2], [1, 1]]).view(3, 2, 1, 1)
    for _ in range(10):
        matrix = (layer(torch.eye(2).view(2, 2, 1, 1)) - layer.bias.view(3, 1, 1)).flatten(1)
    assert torch.linalg.matrix_norm(matrix, 2).item() == pytest.approx(1, abs=1e-4)


def tabular_agent(**options):
    network = nets.QNetwork(nets.OneHot(4), 2, bias=False, head_scale=0)
    # The gradient of a squared error is twice the error, so this is a step size of 0.7.
    return DQN(network, nets.SGD(network.parameters(), 0.35), batch_size=1, loss=squared_loss, **options)


def transition(state, action, reward, following):
    columns = [[state]], [action], [float(reward)], [0.8], [[following]], [[True, True]], [[True, True]]
    return Transitions(*map(torch.tensor, columns))


def test_one_hot_dqn_with_no_lag_is_tabular_q_learning():
    agent, table = tabular_agent(), np.zeros((4, 2))
    for state, action, reward, following in np.random.default_rng(0).integers((4, 2, 9, 4), size=(200, 4)).tolist():
        table[state, action] += 0.7 * (reward + 0.8 * table[following].max() - table[state, action])
        agent.update(transition(state, action, reward, following))
        agent.target.sync()
    np.testing.assert_allclose(agent.network.head.weight.detach().T, table, rtol=1e-4)


def test_a_burst_is_the_same_as_its_updates_one_by_one():
    together, apart = tabular_agent(), tabular_agent()
    batches = [transition(0, 1, 5, 1), transition(0, 1, 3, 2), transition(2, 0, 1, 0)]
    together.update(Transitions(*map(torch.cat, zip(*batches, strict=True))))
    for batch in batches:
        apart.update(batch)
    assert torch.equal(together.network.head.weight, apart.network.head.weight)


def test_gradients_are_clipped_and_measured_before_that():
    agent = tabular_agent(max_gradient_norm=1.0)
    agent.update(transition(0, 0, 10, 1))
    assert agent.network.head.weight[0, 0].item() == pytest.approx(0.35)
    assert agent.take_metrics(0) == {"q": 0, "loss": 100, "gradient_norm": 20, "epsilon": 0}
    assert agent.take_metrics(0) == {"epsilon": 0}
