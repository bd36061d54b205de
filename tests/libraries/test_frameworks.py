"""The errors with which a view answers its own caller, raised under a plain breaker."""

import fastapi
import flask
import pytest
from django.core import exceptions, validators
from django.db import connection, models
from django.shortcuts import get_object_or_404

from tests.libraries.support import ANSWERED, REJECTION, judged, set_up_django
from tests.support import boom
from tripwatch import RejectedError


def abort_in_fastapi(status):
    raise fastapi.HTTPException(status)


@pytest.mark.parametrize("abort", [flask.abort, abort_in_fastapi])
class TestAborting:
    def test_a_healthy_no(self, abort):
        assert judged(abort, 404) == ANSWERED

    @pytest.mark.parametrize("status", [429, 503])
    def test_a_throttle_or_a_server_fault(self, abort, status):
        assert judged(abort, status) == ("failure", str(status), 0)

    def test_our_own_rejection(self, abort, rejecting):
        with pytest.raises(Exception) as unavailable:
            abort(503)

        def view():
            try:
                rejecting.call(int)
            except RejectedError as error:
                raise unavailable.value from error

        assert judged(view) == REJECTION


def test_flasks_redirects_missing_fields_and_ready_responses():
    with flask.Flask("shop").test_request_context():
        assert judged(lambda: flask.request.args["missing"]) == ANSWERED
        assert judged(flask.abort, flask.redirect("/login")) == ANSWERED
        assert judged(flask.abort, flask.Response(status=502)) == ("failure", "502", 0)


def test_djangos_healthy_noes():
    set_up_django()

    class Product(models.Model):
        class Meta:
            app_label = "shop"

    with connection.schema_editor() as editor:
        editor.create_model(Product)
    Product.objects.bulk_create([Product(1), Product(2)])
    assert judged(lambda: Product.objects.get(id=3)) == ANSWERED
    assert judged(lambda: get_object_or_404(Product, id=3)) == ANSWERED
    assert judged(lambda: Product.objects.create(id=1)) == ANSWERED
    assert judged(Product.objects.get) == ANSWERED
    assert judged(validators.validate_email, "nobody") == ANSWERED
    for kind in (exceptions.PermissionDenied, exceptions.BadRequest, exceptions.DisallowedHost):
        assert judged(boom, kind()) == ANSWERED
    assert judged(boom, exceptions.ImproperlyConfigured())[0] == "failure"
