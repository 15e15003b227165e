"""The order of the gateway's middleware."""

import itertools

from gym_host.server.middleware import Layer, Middleware, build_middleware_stack


async def record_calls(layers, scope_type="http", **options):
    calls = []

    def create_middleware(layer):
        def dispatch(app, scope, receive, send):
            calls.append(layer)
            return app(scope, receive, send)

        return Middleware(layer, dispatch, **options)

    async def endpoint(scope, receive, send):
        calls.append("endpoint")

    await build_middleware_stack(endpoint, map(create_middleware, layers), scope_type)({}, None, None)
    return calls


async def test_middleware_runs_in_layer_order_regardless_of_registration_order():
    expected = [Layer.HEADER_AUTH, Layer.COOKIE_AUTH, Layer.API_KEY, Layer.WORKER_ROUTING]
    for layers in itertools.permutations(expected):
        assert await record_calls(layers) == [*expected, "endpoint"]


async def test_websocket_skips_middleware_unless_it_is_in_scope_types():
    layers = [Layer.BODY_LIMIT]
    assert await record_calls(layers, "websocket") == ["endpoint"]
    assert await record_calls(layers, "websocket", scope_types=("websocket",)) == [*layers, "endpoint"]
