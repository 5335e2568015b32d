import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxba.solver.factors import scalarize

BIG = np.random.default_rng(1).normal(size=(3, 400)).astype(np.float32)
SCALAR = {
    "products": lambda m, v: m @ v + jnp.einsum("ij,ki,k->j", m, m, v) + jnp.cross(v, m[0]),
    "moves": lambda m, v: jnp.concatenate([m.T[::-1].ravel()[1::2], jnp.pad(v, (1, 2)), jnp.stack([v, v], 1).ravel()]),
    "indexing": lambda m, v: m[np.array([2, 0])].sum(0) + v.at[1].set(m[1, 1]) + jnp.eye(3)[1] * v[-1],
    "a fill value that is not used": lambda m, v: v.at[np.array([0, 2])].get(mode="fill", fill_value=0) * m[0, 0],
    "elementwise": lambda m, v: jnp.where(v > 0, jnp.arctan2(v, m[0]), jnp.exp(v) / m[1] ** 3) - jnp.clip(v, 0, 0.5),
    "reductions": lambda m, v: jnp.linalg.norm(m, axis=1) * m.max() + v.mean() / m.prod(),
    "jacobian": lambda m, v: jax.jacfwd(lambda v: (m @ v)[:2] / (m @ v)[2] ** -2)(v),
    "hessian": lambda m, v: jax.hessian(lambda v: jnp.log1p((m @ v)[::2] @ v[1:] ** 2 * 0.01))(v),
    "custom rule": lambda m, v: jax.nn.softplus(v) * jax.nn.relu(m[0]),
}
WHOLE = {
    "a linear solve": lambda m, v: jnp.linalg.solve(m + 5 * jnp.eye(3), v),
    "a traced index": lambda m, v: m[jnp.argmax(v)],
    "a fill value": lambda m, v: v.at[np.array([0, 7])].get(mode="fill", fill_value=2) * m[0, 0],
    "a large constant": lambda m, v: jnp.tanh(v @ BIG).mean(keepdims=True),
}


@pytest.mark.parametrize("name", SCALAR | WHOLE)
def test_replay_equals_vmap(name, monkeypatch):
    if name in SCALAR:
        monkeypatch.delattr(scalarize, "_vmap_rows")
    function, rng = (SCALAR | WHOLE)[name], np.random.default_rng(0)
    per_tile, per_row = np.float32(rng.normal(size=(3, 3, 4, 1))), np.float32(rng.normal(size=(3, 4, 5)))

    @jax.jit
    def replayed(m, v):
        output = scalarize.map_rows(
            function, scalarize.Columns(m, (3, 3)), scalarize.Columns(v, (3,)), differentiable=False
        )
        return jnp.stack([jnp.broadcast_to(scalarize.to_array(x), (4, 5)) for x in output.flat], -1)

    expected = jax.jit(jax.vmap(jax.vmap(function, (None, 1)), (2, 1)))(per_tile[..., 0], per_row)
    assert_allclose(replayed(per_tile, per_row), expected.reshape(4, 5, -1), rtol=2e-4, atol=1e-5)
