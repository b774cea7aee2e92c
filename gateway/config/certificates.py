"""The certificate files that the settings name."""

import ssl

from gateway.config.loading import ConfigError
from gateway.config.schema import Config


def tls_context(config: Config) -> ssl.SSLContext | None:
    """The listener's TLS context, or None. Also checks that every CA file loads. Raises ConfigError."""
    for ca in {route.upstream_ca for route in config.routes} | {config.upstream_ca, config.store.ca}:
        try:
            if ca:
                ssl.create_default_context(cafile=ca)
        except OSError:
            raise ConfigError(f"{ca}: not a file of PEM certificates") from None
    if not config.tls:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.set_alpn_protocols(["http/1.1"])
    try:
        context.load_cert_chain(config.tls.cert, config.tls.key, password="")
    except OSError:
        raise ConfigError(
            f"{config.tls.cert}: expected a PEM certificate that matches the unencrypted key in {config.tls.key}"
        ) from None
    return context
