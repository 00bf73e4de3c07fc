"""Layouts keep the distances that they can, and thinned graphs keep their shape."""

import numpy as np
import pytest
from scipy.spatial.distance import pdist
from sklearn.decomposition import PCA

from dppserve.errors import InvalidInputError
from dppserve.graphs.graph import Graph
from dppserve.graphs.layout import GraphLayout
from dppserve.linalg.plane import Plane


def grid(height, width):
    nodes = np.arange(height * width).reshape(height, width)
    sources = np.concatenate([nodes[:-1].ravel(), nodes[:, :-1].ravel()])
    return Graph.of_edges(sources, np.concatenate([nodes[1:].ravel(), nodes[:, 1:].ravel()]))


@pytest.mark.parametrize("shape", [(60, 5), (8, 40)], ids=["tall", "wide"])
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1, 1e7), (1e306, 0), (1e-300, 0)])
def test_the_plane_is_that_of_the_first_two_principal_components(shape, scale, offset):
    rows = np.random.default_rng(0).normal(size=shape) * np.linspace(3, 1, shape[1])
    reference = PCA(2, svd_solver="full").fit(rows)
    plane = Plane.of_rows(rows * scale + offset)
    found, wanted = pdist(plane.place(rows * scale + offset)), pdist(reference.transform(rows))
    np.testing.assert_allclose(found / found.max(), wanted / wanted.max(), atol=1e-7)
    assert plane.variance_kept == pytest.approx(reference.explained_variance_ratio_.sum())


@pytest.mark.parametrize("rows", [[[1.0, 2, 3]], [[0.1, 0.2, 0.3]] * 7], ids=["one", "equal"])
def test_rows_without_spread_share_one_place(rows):
    assert not Plane.of_rows(rows).place(np.array(rows)).any()


def test_a_row_whose_place_overflows_is_refused():
    with pytest.raises(InvalidInputError, match="too far"):
        Plane.of_rows(np.eye(3) * 1e-300).place(np.array([[1e300, 0, 0]]))


def test_a_grid_is_drawn_as_a_grid():
    layout = GraphLayout.of_graph(grid(12, 30), 1000)
    assert np.corrcoef(pdist(layout.places), pdist(np.argwhere(np.ones((12, 30)))))[0, 1] > 0.95
    assert (len(layout.shown), len(layout.edges), layout.notes) == (360, 11 * 30 + 12 * 29, ())


def test_a_thinned_path_is_the_path_through_the_nodes_shown():
    layout = GraphLayout.of_graph(grid(1, 500), 40)
    assert len(layout.shown) == 40
    assert layout.edges.tolist() == np.column_stack([layout.shown[:-1], layout.shown[1:]]).tolist()
    assert "stands for those nearest" in layout.notes[0]


def test_the_edges_of_a_dense_graph_are_thinned_with_a_note():
    layout = GraphLayout.of_graph(Graph.of_edges(*np.triu_indices(30, 1)), 30)
    assert len(np.unique(layout.edges, axis=0)) == 240
    assert layout.notes == ("Thinned to a fixed random sample of 240 of the 435 edges.",)


def test_the_leaves_of_a_star_do_not_hide_each_other():
    layout = GraphLayout.of_graph(Graph.of_edges([0] * 200, range(1, 201)), 1000)
    assert len(np.unique(layout.places.round(4), axis=0)) == 201


def test_several_components_are_refused():
    with pytest.raises(InvalidInputError, match="largest"):
        GraphLayout.of_graph(Graph.of_edges([0, 2], [1, 3]), 10)
