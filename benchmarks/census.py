"""Count what a call would ask of an H100, on a machine without a card: `make census`.

XLA compiles each call for the card, and its optimised program is read. A small kernel takes about
2.5 µs to launch on an H200 whatever it computes, so the launches model the time of most calls here.
A loop whose length depends on the data counts as eight trips, each with a wait for the host, and a
branch as its cheapest arm and a wait. The exit status is 1 if a count passes its limit.
"""

import argparse
import collections
import re
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies
from scipy import sparse

import jlogit
from jlogit import bayes, crf, expfam, online

_UNKNOWN_TRIPS = 8
_KERNELS = {"fusion", "custom-call", "copy", "sort"}
_CARD = {
    "cuda_compute_capability": "{ major: 9 }",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "l2_cache_size": 50 * 2**20,
    "memory_bandwidth": 3_352_320_000_000,
    "device_memory_size": 84_929_347_584,
}


class Case(NamedTuple):
    """A call, its arguments or their shapes, and the most that it may take."""

    function: Callable[..., Any]
    arguments: tuple
    max_launches: float = np.inf
    max_scratch_mb: float = np.inf


def _compiled(function: Callable[..., Any], arguments: tuple) -> Any:
    facts = " ".join(f"{name}: {value}" for name, value in _CARD.items())
    target = (
        f'gpu_device_info {{ {facts} }} platform_name: "CUDA" dnn_version_info {{ major: 9 }} '
        'runtime_version { major: 13 } device_description_str: "NVIDIA H100 80GB HBM3"'
    )
    topology = topologies.get_topology_desc(platform="cuda", topology="1x1x1", target_config=target)
    on_card = partial(
        jax.ShapeDtypeStruct, sharding=jax.sharding.SingleDeviceSharding(*topology.devices)
    )
    shapes = jax.tree.map(lambda leaf: on_card(leaf.shape, leaf.dtype), arguments)
    # jlogit chooses its forms by the default device.
    with jax.default_device("gpu"):
        traced = jax.jit(function).trace(*shapes)
    return traced.lower().compile()


def launches_and_waits(program: str) -> tuple[int, int]:
    """The kernel launches and the waits for the host in one run of an optimised HLO module."""
    instructions, name = collections.defaultdict(list), ""
    for line in program.splitlines():
        if header := re.match(r"(ENTRY|%[^ ]+) .*\{$", line):
            name = header[1]
        elif found := re.match(r" +(?:ROOT )?%[^ ]+ = .*?[^ ] ([a-z-]+)\((.*)", line):
            instructions[name].append(found.groups())

    def callees(attributes: str, *keys: str) -> list[str]:
        values = re.findall(rf"(?:{'|'.join(keys)})=(\{{[^}}]*|%[^ ,]+)", attributes)
        return re.findall(r"%[^ ,]+", " ".join(values))

    def count(computation: str) -> tuple[int, int]:
        launches = waits = 0
        for opcode, rest in instructions[computation]:
            more, trips = (int(opcode in _KERNELS), 0), 1
            if opcode == "call":
                more = count(*callees(rest, "to_apply"))
            elif opcode == "conditional":
                arms = callees(rest, "branch_computations", "(?:true|false)_computation")
                more = min(map(count, arms), key=sum)
                waits += 1
            elif opcode == "while":
                more = count(*callees(rest, "body"))
                if known := re.search(r"known_trip_count\D+(\d+)", rest):
                    trips = int(known[1])
                else:
                    more, trips = (more[0] + 1, more[1] + 1), _UNKNOWN_TRIPS
            launches, waits = launches + trips * more[0], waits + trips * more[1]
        return launches, waits

    return count("ENTRY")


def _array(*shape: int, dtype: type = np.float32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def _table(rows: int, features: int) -> tuple:
    return _array(rows, features), _array(rows, dtype=np.int32)


def _gradient(model: Any, *labels: Any) -> Any:
    return jax.value_and_grad(lambda scores: crf.log_prob(scores, *labels).sum(), allow_int=True)(
        model
    )


def _stream(learner: online.Learner, batch_size: int, limit: int) -> Case:
    state = learner.init(jax.random.key(0), bayes.normal_prior(30))
    run = partial(online.run, learner, batch_size=batch_size)
    return Case(run, (state, *_table(100_000, 30)), limit)


def _cases() -> dict[str, Case]:
    key, ridge = jax.random.key(0), partial(jlogit.fit, l2=1.0)
    scores = _array(32, 128, 9), _array(9, 9)
    chain, tags = crf.Chain(*scores), _array(32, 128, dtype=np.int32)  # pyright: ignore[reportArgumentType]
    packed = crf.Chain(*scores, resets=_array(32, 128, dtype=bool))  # pyright: ignore[reportArgumentType]
    segments = crf.Segments(_array(16, 512, 16, 20), _array(20, 20))  # pyright: ignore[reportArgumentType]
    words = sparse.random_array((20_000, 50_000), density=5e-4, rng=0)  # pyright: ignore[reportCallIssue]
    prior = bayes.normal_prior(100)
    return {
        "CRF loss and gradient": Case(_gradient, (chain, tags), 210),
        "packed CRF loss and gradient": Case(_gradient, (packed, tags)),
        "Viterbi": Case(crf.viterbi, (chain,), 260),
        "entropy": Case(crf.entropy, (chain,), 400),
        "sampling paths": Case(crf.sample, (key, chain)),
        "five best paths": Case(partial(crf.top_k, k=5), (chain,)),
        "segment marginals": Case(crf.marginals, (segments,)),
        "adf": _stream(online.adf(), 1, 20_000),
        "online.svi": _stream(online.svi(), 1000, 80_000),
        "bayes.svi": Case(bayes.svi, (key, prior, *_table(100_000, 100))),
        "dense fit": Case(ridge, _table(1_000_000, 100), max_scratch_mb=420),
        "bootstrap": Case(
            jax.vmap(lambda x, y, weight: ridge(x, y, sample_weight=weight), (None, None, 0)),
            (*_table(500, 10), _array(1000, 500)),
        ),
        "sparse fit": Case(ridge, (jlogit.as_sparse(words), _table(20_000, 0)[1])),
        "LDA fit": Case(
            partial(expfam.fit, expfam.Gaussian("shared"), num_classes=5), _table(200_000, 50)
        ),
    }


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    cases = _cases()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.census", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=cases, default=cases)
    names, too_large = parser.parse_args().only, []
    print("| call | launches | waits for the host | scratch |\n|---|---|---|---|")
    for name in names:
        case = cases[name]
        program = _compiled(case.function, case.arguments)
        launches, waits = launches_and_waits(program.as_text())
        scratch_mb = program.memory_analysis().temp_size_in_bytes / 2**20
        print(f"| {name} | {launches:,} | {waits:,} | {scratch_mb:,.0f} MB |", flush=True)
        if launches > case.max_launches or scratch_mb > case.max_scratch_mb:
            too_large.append(name)
    if too_large:
        sys.exit(f"Past the limit: {', '.join(too_large)}.")


if __name__ == "__main__":
    main()
