"""Time one cold start. This has to be a new interpreter, and nothing may import torch early."""

import importlib
import json
import time


def main():
    started = time.perf_counter()
    torch = importlib.import_module("torch")
    figures = {"import": time.perf_counter() - started}

    import regent

    meshes = []
    for name in ("first", "second"):
        started = time.perf_counter()
        meshes.append(regent.proc_mesh(dp=2, device="cpu"))
        with meshes[-1].activate():
            result = regent.inspect(torch.ones(8, 8) + 1)
        figures[name] = time.perf_counter() - started
        assert result.tolist() == [[2] * 8] * 8
    for mesh in meshes:
        mesh.close()
    print(json.dumps(figures | {"extra": figures["first"] - figures["import"]}))


if __name__ == "__main__":
    main()
