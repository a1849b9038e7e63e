import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings
from support import BOARD, LINE, RATE, voices

from torchiva.simulation import Room, render

settings.register_profile(
    "quick", max_examples=20, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def scene():
    """10 s of two talkers at 60 and 130 degrees, on a line of four microphones 8 cm apart."""
    room = Room((7.0, 5.0, 3.0), rt60=0.16, centre=(3.3, 1.8, 1.3))
    responses = room.responses(LINE, [room.place(60, 1.5), room.place(130, 1.5)], RATE)
    return render(0.03 * voices(10), responses, LINE, RATE, np.random.default_rng(0), sir=0)


@pytest.fixture(scope="session")
def lively():
    """10 s of two talkers at 60 and 170 degrees, 15 degrees above a circle of four microphones, at an RT60 of 0.4 s."""
    room = Room((6.0, 5.0, 3.0), rt60=0.4, centre=(3.1, 2.2, 0.9))
    responses = room.responses(BOARD, [room.place(60, 1.5, 15), room.place(170, 1.5, 15)], RATE)
    return render(0.03 * voices(10), responses, BOARD, RATE, np.random.default_rng(0), sir=0)


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)
