"""`preset=` stands for ordinary rules. They are written out when a policy is read, so nothing else knows of presets."""

from pinfold._policy.language import call_table, keys
from pinfold._policy.rule import Rule

# Process pools pickle and signal. joblib's workers enable faulthandler, and threadpoolctl opens BLAS with ctypes.
_RULES = {
    "agent": """
        python-import=@stdlib,@installed
        python-api=ALLOW:threads,process-exec,process-control,deserialization,dynamic-code
        python-api=ALLOW:ctypes.CDLL,faulthandler.enable
        limit-time=5m
        limit-cpu=5m
        limit-memory=2GB
        limit-processes=64
        limit-threads=256
        limit-open-files=1024
        limit-file-size=1GB
        limit-disk=1GB
        limit-output=10MB
    """
}


def written_out(explicit: list[Rule]) -> list[Rule]:
    """The rules, followed by those of their preset that none of them overrides."""
    preset = next(rule for rule in explicit if rule.key == "preset")
    origin = f"{preset.origin}, through preset={preset.value}"
    explicit = [rule for rule in explicit if not rule.origin.endswith(f", through preset={preset.value}")]
    taken = set(map(keys.slot, explicit))
    denied = {rule.value.removeprefix("DENY:") for rule in explicit if rule.key == "python-api"}
    if any(rule.key.startswith("eval-") and not rule.profile for rule in explicit):
        denied.add("dynamic-code")  # Unchecked eval would leave those keys without effect.

    def is_overridden(rule: Rule) -> bool:
        if rule.key != "python-api":
            return keys.slot(rule) in taken
        target = rule.value.removeprefix("ALLOW:")
        category = target if target in call_table.CATEGORIES else call_table.category_of(target)
        return keys.slot(rule) in taken or not denied.isdisjoint(("*", category, target))

    lines = (line.split("=") for line in _RULES[preset.value].split())
    implied = (rule for key, value in lines for rule in keys.Line(key, value, origin, "/", "", {}).rules())
    return explicit + [rule for rule in implied if not is_overridden(rule)]
