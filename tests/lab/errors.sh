# Reports what went wrong, and what to do about it.

die() {
    echo "lab: $*" >&2
    exit 1
}

# Takes PROGRAM:DEBIAN_PACKAGE pairs, and names every missing package at once.
require_programs() {
    local pair missing=()
    for pair; do
        command -v "${pair%:*}" >/dev/null || missing+=("${pair#*:}")
    done
    ((${#missing[@]} == 0)) || die "the host lacks programs; run: apt-get install ${missing[*]}"
}
