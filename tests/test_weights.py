import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from torchiva.weights import load_network, save_network, shipped_weights


def test_the_shipped_network_is_small_and_survives_a_round_trip(tmp_path):
    state = torch.get_rng_state()
    network = load_network()
    assert torch.equal(state, torch.get_rng_state())
    assert sum(parameter.numel() for parameter in network.parameters()) < 500_000
    save_network(network, tmp_path / "copy.safetensors", "pilot", {})
    torch.testing.assert_close(load_network(tmp_path / "copy.safetensors").state_dict(), network.state_dict())


def test_bad_files_are_named(tmp_path):
    path, tensors = tmp_path / "weights.safetensors", load_file(shipped_weights())
    with pytest.raises(FileNotFoundError, match="no weights file"):
        load_network(path)
    path.write_bytes(shipped_weights().read_bytes()[:-100])
    with pytest.raises(ValueError, match="damaged"):
        load_network(path)
    save_file(tensors, path)
    with pytest.raises(ValueError, match="not a torchiva weights file"):
        load_network(path)
    save_file(tensors, path, {"torchiva": json.dumps({"format": 3})})
    with pytest.raises(ValueError, match=r"format 3.*upgrade"):
        load_network(path)
