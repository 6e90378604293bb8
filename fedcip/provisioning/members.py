"""What each client's `client.toml` starts as."""

from typing import Any

from fedcip_common.config import OWN_NAME, Config, LocalSettings, Share, Sources


def local_settings(config: Config, name: str, share: Share | None = None) -> LocalSettings:
    task = config.task
    sources: dict[str, Any] = {key: getattr(task, key) for key in Sources.model_fields} | {
        "dataset": task.dataset.replace(OWN_NAME, name),
        "data_dir": task.data_dir and task.data_dir.replace(OWN_NAME, name),
    }
    return LocalSettings(
        **sources, device=config.training.device, keep_received=config.simulation.keep_received, share=share
    )


def founder_settings(config: Config, index: int) -> LocalSettings:
    """Unless each has a path of its own, the founders split one data set."""
    task, names = config.task, config.federation.clients
    share = Share(index=index, of=len(names), partition=task.partition, concentration=task.concentration)
    return local_settings(config, names[index], None if task.is_per_client else share)
