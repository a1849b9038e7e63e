import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import RATE, error, plane_wave

from torchiva import MicArray
from torchiva.geometry.spec import parse_array
from torchiva.io.presets import PRESETS

POSITIONS = [[0.03, 0.0, 0.0], [-0.015, 0.026, 0.0], [-0.015, -0.026, 0.0]]


def read(tmp_path, content, name="array.csv"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return MicArray.from_file(tmp_path / name)


@given(st.floats(-360, 360), st.floats(-90, 90))
def test_steering_matches_an_independent_plane_wave(device, azimuth, elevation):
    array = MicArray([[0, 0, 0], [0.1, 0, 0], [0, 0.07, 0], [0.02, 0, 0.05]])
    spectrum = torch.fft.rfft(plane_wave(torch.eye(255)[0], array.positions, azimuth, elevation=elevation))
    steering = array.steering(torch.fft.rfftfreq(255, 1 / RATE, device=device), azimuth, elevation)
    assert error(steering, (spectrum / spectrum[0]).T) < 1e-4


def test_layouts_and_containers():
    assert MicArray.linear(3, 0.1).positions.tolist() == [[-0.1, 0, 0], [0, 0, 0], [0.1, 0, 0]]
    np.testing.assert_allclose(MicArray.circular(4, 0.1).positions[:2], [[0.1, 0, 0], [0, 0.1, 0]], atol=1e-12)
    for container in (np.array(POSITIONS)[:, :2], torch.tensor(POSITIONS, dtype=torch.float64, requires_grad=True)):
        assert MicArray(container).positions.tolist() == POSITIONS
    assert MicArray.linear(3, 0.1).is_line and not MicArray(POSITIONS).is_line


@pytest.mark.parametrize(
    ("positions", "message"),
    [
        ([[0, 0], [0.1, 0], [0.1, 0]], "2 and 3.*same point"),
        ([[-32, 0], [32, 0]], "metres, not millimetres"),
        ([[0, 0]], "2 to 64 microphones"),
        ([[0.01 * k, 0] for k in range(65)], "2 to 64 microphones"),
        (np.zeros((3, 4)), r"\(mic, 3\).*\(3, 4\)"),
        ([[0, 0], [0.1]], "rows of 2 or 3 numbers"),
        ([[0, 0], [np.nan, 0]], "NaN"),
    ],
)
def test_bad_geometry_is_named(positions, message):
    with pytest.raises(ValueError, match=message):
        MicArray(positions)


@pytest.mark.parametrize(
    "text",
    [
        "0.03 0\n-0.015  0.026\n-0.015 -0.026",
        "# metres\n 0.03, 0, 0 # front\n\n-0.015, 0.026, 0\n-1.5e-2, -0.026, 0\n",
        "\ufeffX;Y;Z\r\n0,03;0;0\r\n-0,015;0,026;0\r\n;;\r\n-0,015;-0,026;0\r\n",
        "My array, 2026,\n,,\nx,y,\n0.03,0,\n-0.015,0.026,\n-0.015,-0.026,\n",
        'x,y\n"0,03",0\n"-0,015","0,026"\n"-0,015","-0,026"\n',
        "0,03 0\n\N{MINUS SIGN}0,015 0,026\n-0,015 -0,026\n",
        "Mic\ty (mm)\tx (mm)\tnote\n1\t0\t30\tfront\n2\t26\t-15\t\n3\t-26\t-15\t\n",
        "# x [cm] y [cm]\n3 0\n-1.5 2.6\n-1.5 -2.6\n",
        "1 0.03 0\n2 -0.015 0.026\n3 -0.015 -0.026\n",
        "front,0.03,0\nleft,-0.015,0.026\nright,-0.015,-0.026\n",
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    np.testing.assert_allclose(read(tmp_path, text).positions, POSITIONS, atol=1e-12)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no microphone positions"),
        ("0.03 O\n-0.015 0.026\n-0.015 -0.026", "line 1.*'O'"),
        ("0.03 0 0\n-0.015 0.026\n-0.015 -0.026 0", "line 2.*column 3"),
        ("x,y\n0,03,0\n-0,015,0,026\n", "line 2.*decimal commas"),
        ("0,03,0,0\n0,06,0,0\n", "2 or 3 coordinates"),
        ("0 0.1 0.2 0.3\n0 0 0 0\n0 0 0 0", "one microphone on each row"),
        ("mic,x,y\n2,0,0\n1,0.1,0\n", "channel order"),
        ("x (ft),y (ft)\n0,0\n1,0\n", "'ft'"),
        ("0 0\n0.1 0".encode("utf-16"), "UTF-8"),
        pytest.param("0 0\n" * 300_000, "limit of 1 MiB", id="huge"),
    ],
)
def test_doubtful_tables_are_refused(tmp_path, content, message):
    with pytest.raises(ValueError, match=f"array.csv: .*{message}"):
        read(tmp_path, content)


def test_json_acoular_and_odas(tmp_path):
    xml = "".join(f'<pos Name="P" x=" {x}" y="{y}\t" z="{z}"/>' for x, y, z in POSITIONS)
    mics = ", ".join(f"{{ mu = ({x:+}, {y:+}, {z:+}); }}" for x, y, z in POSITIONS)
    files = {
        "bare.json": json.dumps(POSITIONS),
        "named.JSON": "\ufeff" + json.dumps({"name": "mine", "positions": POSITIONS}),
        "a.xml": f'<?xml version="1.0"?><MicArray>{xml}</MicArray>',
        "a.cfg": f"raw: {{ nChannels = 5; }}\nmapping: {{ map: (4, 2, 3); }}\ngeneral: {{ mics = ({mics}); }};",
    }
    for name, text in files.items():
        array = read(tmp_path, text, name)
        assert array.positions.tolist() == POSITIONS
        with pytest.raises(ValueError, match=name):
            read(tmp_path, text[:-20], name)
    assert array.channels_in(5) == [3, 1, 2]
    with pytest.raises(ValueError, match="unit"):
        read(tmp_path, json.dumps({"positions": POSITIONS, "unit": "cm"}), "a.json")


def test_presets_and_their_channel_maps():
    assert [len(MicArray.preset(name)) for name in PRESETS] == [4, 4, 6, 8, 7, 4, 4, 7, 7, 4, 6, 16]
    board = parse_array("ReSpeaker-USB")
    assert [board.channels_in(count) for count in (6, 4, 5)] == [[1, 2, 3, 4], [0, 1, 2, 3], None]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("linear:4", "COUNT:METRES"),
        ("linear:4:-0.1", "positive"),
        ("circular:4:32", "millimetres"),
        ("linear:999999999999:0.1", "2 to 64"),
        ("respeaker", "respeaker-usb"),
    ],
)
def test_bad_specs(spec, message):
    with pytest.raises(ValueError, match=message):
        parse_array(spec)


@pytest.mark.parametrize("text", ["0 0 0\n1 0.5 0\n2 0 0.5", "1,0,0\n2,0,0\n3,0,0", "0.0 0.1 0\n1.0 0 0\n2.0 0 0.1"])
def test_x_that_looks_like_row_numbers_is_read_as_written(tmp_path, text):
    assert read(tmp_path, text).positions[:, 0].diff().tolist() == [1, 1]


def test_an_odas_speed_of_sound_and_facing_are_used(tmp_path):
    mics = ", ".join(f"{{ mu = (0.0, {y}, 0.0); direction = (1.0, 0.0, 0.0); }}" for y in (-0.03, 0.03))
    text = "raw: { nChannels = 2; } mapping: { map: (1, 2); }"
    text += f" general: {{ speedofsound: {{ mu = 686.0; }}; mics = ({mics}); }};"
    array = read(tmp_path, text, "a.cfg")
    assert array.positions[:, 1].tolist() == [-0.015, 0.015]
    for each in (array, MicArray.preset("playstation-eye")):
        assert (each.in_front(torch.tensor([20.0, 160, 200])) % 360).tolist() == [20, 20, 340]
