"""`specdec profiles`"""

from specdec_cli.cli import options
from specdec_cli.cli.jobs import print_json
from specdec_cli.ui.console import printable


def profiles(as_json: options.Json = False) -> None:
    """List the built-in profiles and your own."""
    from specdec_cli.config.profiles import BrokenProfile, list_profiles, user_profile_folder

    records = [
        {"name": profile.name, "path": str(profile.path), "error": profile.error}
        if isinstance(profile, BrokenProfile)
        else {"name": profile.name, "path": str(profile.path), "description": profile.description}
        | {"measured": profile.measured, "settings": profile.values}
        for profile in list_profiles()
    ]
    if as_json:
        print_json(records)
        return
    width = max(len(str(record["name"])) for record in records)
    for record in records:
        about = record.get("error") or f"{record['description']}{'' if record['measured'] else ' (unmeasured)'}"
        print(printable(f"{record['name']:{width}}  {' '.join(str(about).split())}"))
    print(printable(f"\nYour own go in {user_profile_folder()}"))
