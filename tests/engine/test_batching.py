from himamba_cli.engine.batching import shared_canvases


def test_pictures_join_a_larger_canvas_only_where_that_saves_time():
    sizes = [(40, 40), (39, 40), (20, 41), (24, 24), *[(38, 38)] * 20]
    assert shared_canvases(dict(enumerate(sizes)), 1000) == {
        (40, 40): [0, 1],
        (38, 38): [*range(4, 24), 3],
        (20, 41): [2],
    }
