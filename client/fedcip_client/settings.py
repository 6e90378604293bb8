"""A member's own settings, with all that its paths stand for."""

from fedcip_common.config.loading import load_settings
from fedcip_common.config.models import LocalSettings, anchored
from fedcip_common.kit.code import code_path
from fedcip_common.kit.kits import LOCAL_FILE, ClientKit
from fedcip_common.kit.paths import paths_in


def local_settings(kit: ClientKit, held: LocalSettings | None = None) -> LocalSettings:
    """`held` stands in for the kit's `client.toml`."""
    folder = kit.folder.resolve()
    settings = anchored(held or load_settings(LocalSettings, folder / LOCAL_FILE), folder)
    settings = paths_in(folder.parent.parent, folder, kit.secrets.terms).filled_in(settings, kit.secrets.name)
    return settings.model_copy(
        update={"import_path": settings.import_path + code_path(folder, kit.terms.code)}
    )
