"""Caddy's configuration. Members reach only Caddy, which passes on nothing but a node's calls."""

import base64
import json
import ssl
from pathlib import Path

from fedcip_common.files import write_durably
from fedcip_common.flower.environment import FLEET_CALLS, FLEET_PATH, LARGEST_REQUEST, PARCEL_PATH
from fedcip_common.kit.credentials import SERVER_NAME, Certificates

PROXY_FILE = "caddy.json"
LISTEN_VARIABLE = "FEDCIP_LISTEN"
SUPERLINK_VARIABLE = "FEDCIP_SUPERLINK"


def write_proxy_config(server_kit: Path, path: Path) -> None:
    """It has the TLS key, and the routes of this release of Flower. So no kit keeps it."""
    certificates = Certificates.read(server_kit)
    ca = base64.b64encode(ssl.PEM_cert_to_DER_cert(certificates.ca)).decode()
    call = {"name": "call", "pattern": f"^{FLEET_PATH}({'|'.join(FLEET_CALLS)})$"}
    forward = {
        "handler": "reverse_proxy",
        "upstreams": [{"dial": f"{{env.{SUPERLINK_VARIABLE}}}"}],
        "transport": {
            "protocol": "http",
            "tls": {"root_ca_pool": [ca], "server_name": SERVER_NAME},
            # The SuperLink closes a connection after five idle seconds, which would race with a request.
            "keep_alive": {"idle_timeout": "2s"},
        },
    }
    limit = {"handler": "request_body", "max_size": LARGEST_REQUEST}
    fleet = {
        "match": [{"method": ["POST"], "path_regexp": call}],
        "handle": [
            # Caddy matches a cleaned path and would forward the raw one.
            {"handler": "rewrite", "uri": FLEET_PATH + "{http.regexp.call.1}?"},
            limit,
            forward,
        ],
        "terminal": True,
    }
    parcel = {
        "match": [{"method": ["GET", "PUT"], "path": [PARCEL_PATH]}],
        "handle": [{"handler": "rewrite", "uri": PARCEL_PATH + "?"}, limit, forward],
        "terminal": True,
    }
    refusal = {"handler": "static_response", "status_code": 403, "body": "Only the fleet API is served.\n"}
    server = {
        "listen": [f"{{env.{LISTEN_VARIABLE}}}"],
        "protocols": ["h1"],
        "read_header_timeout": "30s",
        "automatic_https": {"disable": True},
        "tls_connection_policies": [
            {
                "certificate_selection": {"any_tag": ["server"]},
                "default_sni": SERVER_NAME,
                "protocol_min": "tls1.3",
            }
        ],
        "routes": [fleet, parcel, {"handle": [refusal]}],
    }
    pair = {"certificate": certificates.certificate, "key": certificates.key, "tags": ["server"]}
    config = {
        "admin": {"disabled": True, "config": {"persist": False}},
        # While the SuperLink is down, each node's every try would be logged.
        "logging": {"logs": {"default": {"level": "ERROR", "exclude": ["http.log.error"]}}},
        "apps": {
            "tls": {"certificates": {"load_pem": [pair]}, "disable_ocsp_stapling": True},
            "http": {"servers": {"fleet": server}},
        },
    }
    write_durably(path, json.dumps(config, indent=1).encode())
