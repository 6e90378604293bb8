"""Shows what FedCIP's packages log, for the commands that run for long."""

import logging
import time

PACKAGES = ("fedcip_common", "fedcip_server", "fedcip_client", "fedcip_tracer")


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), flush=True)


def show_logs(with_time: bool = True) -> None:
    formatter = logging.Formatter("%(asctime)s %(message)s" if with_time else None, "%Y-%m-%dT%H:%M:%SZ")
    formatter.converter, handler = time.gmtime, _Printer()
    handler.setFormatter(formatter)
    for logger in map(logging.getLogger, PACKAGES):
        logger.handlers = [handler]
        logger.setLevel(logging.INFO)
