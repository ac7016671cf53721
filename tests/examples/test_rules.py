"""The examples about rules do what they claim."""

import runpy

from tests.examples import EXAMPLES


def run(name, backend, flags):
    main = runpy.run_path(EXAMPLES / f"{name}.py")["main"]
    return main(["--backend", backend.name, *flags.split()])


def test_sparse_diffusion_recovers_the_weights(backend):
    # They start up to 0.3 away.
    assert run("sparse_diffusion", backend, "--nodes 6 --steps 10") < 1e-3


def test_the_in_place_rule_needs_no_second_buffer(backend):
    extra = run("in_place_rule", backend, "--mebibytes 4")
    assert max(*extra["by_rule"], *extra["by_op"]) <= 0.1
    if backend.name == "torch":
        assert min(*extra["by_where"], *extra["by_masked_scatter"]) >= 1
