# shellcheck shell=bash
# with_tool NAME VERSION COMMAND...: run COMMAND with the program NAME on the PATH.
# If it is not there yet, it comes from conda-forge, into a temporary folder.
with_tool() (
    name="$1" version="$2"
    shift 2
    if command -v "$name" >/dev/null; then
        "$@"
    elif command -v micromamba >/dev/null; then
        folder="$(mktemp -d)"
        trap 'rm -rf "$folder"' EXIT
        micromamba create --quiet --yes --prefix "$folder/env" \
            --override-channels --channel conda-forge "$name=$version" >/dev/null
        micromamba run --prefix "$folder/env" "$@"
    else
        echo "This check needs $name $version. Install it and put it on the PATH," >&2
        echo "or install micromamba, which will then fetch it. pytest alone needs neither." >&2
        exit 1
    fi
)
