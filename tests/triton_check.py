"""Each Triton kernel against its plain form, or compiled for sm_90. Triton fixes its mode on import, hence a script."""

import sys

import torch


def calls(device):
    def noise(*shape):
        return torch.randn(*shape, dtype=torch.complex64, device=device)

    bands = torch.tensor([0, 0, 1], device=device)
    for mics, sources, frames, grouping, band_count in ((4, 4, 40, None, 1), (3, 18, 1, bands, 2), (16, 1, 9, None, 3)):
        planes, square = noise(2, 3, 2 * mics, frames).real, (0.3 * noise(2, 35, mics, mics) / mics).tril(-1)
        yield "power", (noise(2, 3, sources, mics).conj(), planes, grouping, band_count)
        yield "covariance", (planes, noise(2, sources, band_count, frames).abs(), grouping)
        yield "solve", ((square + torch.eye(mics, device=device)).roll(1, -1), noise(mics, band_count))
        yield "matmul", (square.mH, noise(2, 35, mics, band_count))
        yield "whitening", (9 * square @ square.mH + torch.eye(mics, device=device) + square + square.mH,)


def compile_for_hopper(name, grid, *arguments):
    import triton
    from triton.backends.compiler import GPUTarget

    from torchiva.primitives import triton_kernels

    kernel, signature, constants = getattr(triton_kernels, name), {}, {}
    for key, value in zip(kernel.arg_names, arguments, strict=True):
        if key.isupper():
            signature[key], constants[key] = "constexpr", value
        else:
            signature[key] = "i32" if isinstance(value, int) else "*i64" if value.dtype == torch.long else "*fp32"
    source = triton.compiler.ASTSource(kernel, signature, constants)
    assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]


if __name__ == "__main__":
    from torchiva.primitives import cuda, plain

    torch.manual_seed(0)
    mode, count = sys.argv[1], 0
    if mode == "compile":
        cuda._launch = compile_for_hopper
    for name, arguments in calls("cuda" if mode == "run" else "cpu"):
        actual, count = getattr(cuda, name)(*arguments), count + 1
        if mode != "compile":
            torch.testing.assert_close(actual, getattr(plain, name)(*arguments), rtol=1e-4, atol=1e-4)
    print(count, "calls passed")
