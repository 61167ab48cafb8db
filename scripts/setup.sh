# Sourced by the scripts beside it. Each need_* function installs something only if it is missing.
# Debian packages go through apt (and sudo); everything else goes into .cache/ in the checkout, or to rustup.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
CACHE=$ROOT/.cache
TARGET=${CARGO_TARGET_DIR:-$ROOT/target}
VENV=$CACHE/venv
TYPESCRIPT=$ROOT/clients/typescript
RUST_VERSION=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' "$ROOT/Cargo.toml")
NODE_VERSION=20
export PATH=$CACHE/bin:$CACHE/rust/bin:$CACHE/node/bin:$PATH:${CARGO_HOME:-$HOME/.cargo}/bin
[[ -z ${FOREBAY_BIN:-} ]] || FOREBAY_BIN=$(realpath -e "$FOREBAY_BIN")

say() { echo "==> $*" >&2; }
die() { echo "$0: $*" >&2; exit 1; }
has() { command -v "$1" >/dev/null; }

# Prints the comment at the top of the running script, and exits with the given status.
usage() { sed -n '2,/^[^#]/s/^# \?//p' "$0"; exit "$1"; }

failed=()
# Runs a command and notes its failure, so that one run shows every fault. `finish` then fails.
step() { say "$*"; "$@" || failed+=("$*"); }
finish() { ((${#failed[@]} == 0)) || die "failed:$(printf '\n  %s' "${failed[@]}")"; }

apt_as_root() {
    has apt-get || die "apt-get is not here, so install these yourself: $1"
    shift
    local sudo=()
    ((EUID == 0)) || sudo=(sudo)
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 "$@" >&2
}

apt_install() {
    say "installing $*"
    apt_as_root "$*" update
    apt_as_root "$*" install --yes --no-install-recommends "$@"
}

# need_programs PROGRAM:PACKAGE...
need_programs() {
    local pair missing=()
    for pair; do has "${pair%%:*}" || missing+=("${pair#*:}"); done
    ((${#missing[@]} == 0)) || apt_install "${missing[@]}"
}

# conda_install FOLDER PACKAGE
conda_install() {
    say "installing $2 from conda-forge"
    micromamba create --yes --quiet --prefix "$CACHE/$1" --channel conda-forge "$2" >&2
    hash -r
}

install_rust() {
    if ! has rustup && ! has micromamba; then
        need_programs curl:curl update-ca-certificates:ca-certificates
        say "installing rustup"
        curl --proto =https -fsS https://sh.rustup.rs | sh -s -- -y --no-modify-path --default-toolchain none >&2
    fi
    if has rustup && rustup toolchain install "$RUST_VERSION" --profile minimal -c clippy -c rustfmt >&2; then
        PATH=$(dirname "$(rustup which --toolchain "$RUST_VERSION" cargo)"):$PATH
        export RUSTUP_TOOLCHAIN=$RUST_VERSION
    else
        has micromamba || die "could not install Rust $RUST_VERSION"
        conda_install rust "rust=$RUST_VERSION"
    fi
}

rust_here() { rustc --version 2>/dev/null | cut -d' ' -f2 || true; }

need_compiler() { need_programs cc:gcc c++:g++ make:make; }

# SQLite and librdkafka are compiled from source, the latter against the system's OpenSSL.
need_rust() {
    need_compiler
    need_programs pkg-config:pkg-config
    pkg-config --exists openssl || apt_install libssl-dev
    has cargo && printf '%s\n' "$RUST_VERSION" "$(rust_here)" | sort -CV || install_rust
}

# Each release of clippy and rustfmt has its own opinions, so these must be of exactly our version.
need_rust_linters() {
    need_rust
    [[ $(rust_here) == "$RUST_VERSION".* ]] && { cargo clippy --version && cargo fmt --version; } &>/dev/null ||
        install_rust
}

# need_release_binary [CARGO_FLAG]...: sets FOREBAY_BIN, unless the caller has.
need_release_binary() {
    [[ -z ${FOREBAY_BIN:-} ]] || return 0
    need_rust
    cargo build --release --locked --manifest-path "$ROOT/Cargo.toml" --target-dir "$TARGET" "$@"
    FOREBAY_BIN=$(realpath "$TARGET/release/forebay")
}

# Sets FOREBAY_BIN, unless the caller has. It builds as scripts/test does, so that no dependency is built twice.
need_debug_binary() {
    [[ -z ${FOREBAY_BIN:-} ]] || return 0
    need_rust
    cargo test --workspace --locked --manifest-path "$ROOT/Cargo.toml" --no-run --test e2e
    FOREBAY_BIN=$(realpath "$TARGET/debug/forebay")
}

need_python() {
    local requirements=$ROOT/tests/python/requirements.txt
    cmp -s "$requirements" "$VENV/requirements.txt" && return
    python3 -c 'import ensurepip' 2>/dev/null || apt_install python3-venv
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' || die "python3 must be 3.11 or newer"
    say "installing Python packages into $VENV"
    python3 -m venv "$VENV"
    "$VENV/bin/pip" install --quiet --disable-pip-version-check --no-compile --requirement "$requirements"
    cp "$requirements" "$VENV"
}

node_is_usable() { has npm && node -e "process.exit(+(parseInt(process.versions.node) < $NODE_VERSION))"; }

need_node() {
    node_is_usable || ! has micromamba || conda_install node "nodejs=$NODE_VERSION"
    node_is_usable || need_programs node:nodejs npm:npm
    node_is_usable || die "install Node.js $NODE_VERSION or newer, or micromamba"
    cmp -s "$TYPESCRIPT/package-lock.json" "$TYPESCRIPT/node_modules/.installed" && return
    say "installing npm packages"
    npm ci --prefix "$TYPESCRIPT" --no-audit --no-fund >&2
    cp "$TYPESCRIPT/package-lock.json" "$TYPESCRIPT/node_modules/.installed"
}

# need_unpacked PROGRAM PACKAGE...: from the first of the packages that exists. Installing it would start a server.
need_unpacked() {
    local program=$1 package folder
    has "$program" && return
    apt_as_root "$program" update
    for package in "${@:2}"; do [[ -z $(apt-cache show "$package" 2>/dev/null) ]] || break; done
    say "taking $program from the package $package"
    folder=$(mktemp -d)
    chown _apt "$folder" 2>/dev/null || true # As root, apt downloads under that user.
    (cd "$folder" && apt-get -qq download "$package" && dpkg-deb --extract ./*.deb .)
    install -D "$folder/usr/bin/$program" "$CACHE/bin/$program"
    rm -rf "$folder"
}

# Debian 13 moved it to a package of its own.
need_promtool() { need_unpacked promtool promtool prometheus; }
