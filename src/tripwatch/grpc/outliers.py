"""Turns on gRPC's own outlier detection, which stops using an unhealthy backend for a while."""

import json
from typing import Any

_SERVICE_CONFIG = "grpc.service_config"
_POLICY = "outlier_detection_experimental"
_SETTINGS = {
    "interval": "2s",
    "baseEjectionTime": "30s",
    "maxEjectionTime": "60s",
    # gRPC counts every status but OK, even NOT_FOUND, and checks this share before each ejection
    # and not after it. A high share would let it eject every backend of a healthy service.
    "maxEjectionPercent": 30,
    "failurePercentageEjection": {
        "threshold": 50,
        "enforcementPercentage": 100,
        "minimumHosts": 2,
        "requestVolume": 5,
    },
}


def with_outlier_detection(options: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Channel options in which outlier detection wraps the user's own balancing policy."""
    given = dict(options)
    try:
        config = json.loads(given.get(_SERVICE_CONFIG, "{}"))
        # gRPC has three ways to name a policy, and prefers them in this order.
        name = config.get("loadBalancingPolicy") or given.get("grpc.lb_policy_name", "round_robin")
        policies = config.get("loadBalancingConfig") or [{name.lower(): {}}]
        first_choice = next(iter(policies[0].keys()))
    except (AttributeError, LookupError, StopIteration, TypeError, ValueError) as error:
        raise ValueError(
            f"outlier_detection cannot read the option {_SERVICE_CONFIG!r}; give a service config "
            "as JSON text"
        ) from error
    if first_choice == _POLICY:
        return options
    if first_choice == "pick_first":
        raise ValueError(
            "outlier_detection has no effect under pick_first, which uses one backend; "
            "give round_robin, or leave the balancing policy out"
        )
    config.pop("loadBalancingPolicy", None)
    config["loadBalancingConfig"] = [{_POLICY: {**_SETTINGS, "childPolicy": policies}}]
    others = [option for option in options if option[0] != _SERVICE_CONFIG]
    return [*others, (_SERVICE_CONFIG, json.dumps(config))]
