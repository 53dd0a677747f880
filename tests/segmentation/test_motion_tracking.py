import numpy as np

from ugg4d.matching.resized_frames import resize_frames
from ugg4d.matching.view_graph import NO_MATCHES, Edge, ViewGraph
from ugg4d.progress import Progress
from ugg4d.runtime.stack import Stack
from ugg4d.segmentation.motion_tracking import fill_along_tracks

COUNT = 7


def test_dropout_is_filled_along_the_flow_and_a_single_detection_is_not_spread():
    views = resize_frames(Stack.wrap(np.full((COUNT, 240, 320, 3), 128, np.uint8)), Progress())
    expected = np.zeros((COUNT, *views.get_map_size(0)[::-1]), np.float32)
    flows = np.zeros((2, *expected.shape[1:], 2), np.float32)
    flows[0, ..., 0], flows[1, ..., 0] = 5, -5
    edge = Edge(NO_MATCHES, NO_MATCHES, flows=Stack.wrap(flows), is_continuous=True)
    graph = ViewGraph(np.arange(COUNT), views, Stack.wrap([]), {(i, i + 1): edge for i in range(COUNT - 1)})
    for index, probability in enumerate(expected):
        probability[20:60, 20 + 5 * index : 50 + 5 * index] = 1
    expected[3, 80:100, 100:120] = 1
    detected = expected.copy()
    detected[[2, 6], 30:] = 0
    detected[:, 40:48][expected[:, 40:48] > 0] *= np.tile(np.abs(np.arange(30) - 15) > 3, 8 * COUNT)  # a hole
    result = fill_along_tracks(Stack.wrap(detected), graph)[:] > 0.5
    np.testing.assert_array_equal(result[[2, 6]], expected[[2, 6]] > 0.5)
    np.testing.assert_array_equal(result[[0, 3, 4]], detected[[0, 3, 4]] > 0.5)
