"""One of the two processes of test_processes.py. Arguments: stage, rank, port and folder."""

import sys
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import sparse

import jlogit
from jlogit import bayes, crf, expfam, sharding, storage, tagger
from tests.sharding.programs import sentences

HEARTBEAT_TIMEOUT = 20


def work_until_killed(fit, checkpoint):
    warnings.simplefilter("ignore", jlogit.ConvergenceWarning)
    result = fit(max_steps=2)
    if jax.process_index() == 0:
        storage.save(checkpoint, result.model)
    print("saved", flush=True)
    while True:
        fit(max_steps=2)


def other_results(own, mesh):
    x, y, weight = sharding.shard_rows(sparse.csr_array(own["x"]), own["y"], mesh=mesh)
    chain, tags = sharding.shard_chain(
        crf.Chain(own["x"][:, None], np.eye(3)), own["y"][:, None], mesh=mesh
    )
    dense = sharding.shard_rows(own["x"], mesh=mesh)[0]
    return {
        "sparse": jlogit.fit(x, y, sample_weight=weight, l2=1).model,
        "chain": crf.log_prob(chain, tags).sum(),
        "means": expfam.fit(expfam.Gaussian(), dense, y, sample_weight=weight).means,
        "svi": bayes.svi(
            jax.random.key(0), bayes.normal_prior(3), dense, y, sample_weight=weight
        ).posterior.mean,
        "tagger": tagger.fit(*sentences(30), mesh=mesh).objective,
    }


def check_that_every_process_sees_an_error(own, model):
    is_last = jax.process_index() == 1
    with pytest.raises(ValueError, match="several hosts"):
        jlogit.predict_proba(model, sharding.shard_rows(own["x"] * (np.nan if is_last else 1))[0])
    with pytest.raises(ValueError, match="differ"):
        sharding.shard_rows(own["x"][:, is_last:])
    with pytest.raises(ValueError, match="blur"):
        sharding.shard_rows(own["x"][: 9 * is_last] + 1e9)


def main(stage, rank, port, folder):
    address, rank, folder = f"127.0.0.1:{port}", int(rank), Path(folder)
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        heartbeat_timeout_seconds=HEARTBEAT_TIMEOUT,
    )
    mesh, own = jax.make_mesh((4,), ("data",)), np.load(folder / f"rows{rank}.npz")
    x, y, weight = sharding.shard_rows(own["x"], own["y"], mesh=mesh)

    def fit(**options):
        return jlogit.fit(x, y, sample_weight=weight, l2=1, **options)

    if stage == "start":
        work_until_killed(fit, folder / "checkpoint")
    result = fit(init=storage.load(folder / "checkpoint"))
    probs = sharding.local_rows(jlogit.predict_proba(result.model, x))[: len(own["y"])]
    check_that_every_process_sees_an_error(own, result.model)
    others = other_results(own, mesh) if stage == "everything" else {}
    storage.save(folder / f"found{rank}", {"fit": result, "probs": probs, **others})


if __name__ == "__main__":
    main(*sys.argv[1:])
