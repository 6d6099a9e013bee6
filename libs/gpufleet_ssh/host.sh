# What gpufleet does on a host, in POSIX sh. It is sent with each call, and never stored there.

umask 077
machine_id=
{ read -r machine_id </etc/machine-id; } 2>/dev/null
base=$HOME/.local/share/gpufleet
state=${GPUFLEET_STATE_DIR:-${XDG_STATE_HOME:-$HOME/.local/state}/gpufleet}
unit=gpufleet-shim.service
authorized_keys=$HOME/.ssh/authorized_keys

say() { printf 'gpufleet:%s=%s\n' "$1" "$2"; }
fail() { say error "$1"; exit 1; }
has() { command -v "$1" >/dev/null 2>&1; }

# Machines may share one home. The first takes the usual folders, and each other gets its own beside them.
choose_folders() {
    owner=$machine_id
    { read -r owner <"$base/machine"; } 2>/dev/null
    if [ "$owner" != "$machine_id" ]; then
        base=$base-$machine_id state=$state-$machine_id unit=gpufleet-shim-$machine_id.service
    fi
}

# Keeps a second apply out until this call ends.
enter() {
    mkdir -p "$base" || fail "Cannot write to $base."
    (set -C && echo "$machine_id" >"$base/machine") 2>/dev/null
    choose_folders
    mkdir -p "$base/builds" && cd "$base" && exec 9<. || exit 1
    if has flock; then flock 9; fi
    return 0
}

is_running() {
    { read -r pid <"$base/shim.pid"; } 2>/dev/null && grep -qsF "$base/builds/" "/proc/$pid/cmdline"
}

# tunnel key
read_key_line() {
    say key_line "$(grep -sF -m 1 " $1 " "$authorized_keys")"
}

# tunnel key, the line as it was read, the line to have. Says `stale` if another apply came between.
write_key_line() {
    mkdir -p "$HOME/.ssh" && exec 8<"$HOME/.ssh" || fail "Cannot write to $HOME/.ssh."
    if has flock; then flock 8; fi
    [ "$(grep -sF -m 1 " $1 " "$authorized_keys")" = "$2" ] || { say stale yes; return; }
    : >>"$authorized_keys" && file=$(readlink -f "$authorized_keys") && cp -p "$file" "$file.gpufleet" && {
        grep -avF " $1 " "$file"
        [ $? -le 1 ] && { [ -z "$3" ] || printf '%s\n' "$3"; }
    } >"$file.gpufleet" && mv "$file.gpufleet" "$file" || fail "Cannot write to $authorized_keys."
}

# tunnel key, the shim's root. It only reads, and starts no Python.
probe() {
    [ -r /proc/sys/kernel/random/boot_id ] || fail "The shim runs only on Linux, and this is $(uname -s)."
    choose_folders
    read -r boot_id </proc/sys/kernel/random/boot_id
    { read -r hostname <"$2/proc/sys/kernel/hostname"; } 2>/dev/null || hostname=$(uname -n)
    say boot_id "$boot_id"
    say hostname "$hostname"
    say base "$base"
    say connection "${SSH_CONNECTION:-}"
    if [ -f "$state/shim.id" ]; then say shim_id "$(cat "$state/shim.id" /etc/machine-id 2>/dev/null | sha256sum)"; fi
    if [ -f "$base/installed" ] && read -r record <"$base/installed"; then say record "$record"; fi
    if [ -s "$state/shim.key" ] && [ -s "$state/shim.crt" ] && [ -s "$state/shim-authority.crt" ]; then
        authority=
        while read -r line; do authority=$authority$line; done <"$state/shim-authority.crt"
        say authority "$authority"
    fi
    if is_running; then say running yes; fi
    read_key_line "$1"
}

find_python() {
    for python in python3 $(seq -f python3.%g 24 -1 11) "$HOME"/.local/bin/python3.* \
        "$HOME"/.pyenv/versions/3*/bin/python3 "$HOME"/.local/share/uv/python/*/bin/python3 \
        "$HOME"/mini*3/bin/python3 "$HOME"/anaconda3/bin/python3 /opt/*conda*/bin/python3; do
        "$python" -I -c 'import sys, venv; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && return
    done
    fail "The host has no Python 3.11 or newer. Install one: \`sudo apt install python3.11\`, \
\`sudo dnf install python3.11\` or, without sudo, \`uv python install 3.12\`."
}

is_usable() {
    [ -f "$base/builds/$1/ready" ] && "$base/builds/$1/bin/python" -I -c 'import grpc' 2>/dev/null
}

# build. Says how it can be installed, unless it is there.
survey() {
    enter
    if is_usable "$1"; then say usable yes; return; fi
    find_python
    say incoming "$(mktemp -d "$base/incoming.XXXXXX")"
    "$python" -I - <<'PYTHON'
import glob, importlib.util, os, platform, sys

def inside(package, pattern):
    found = importlib.util.find_spec(package)
    return glob.glob(os.path.join(os.path.dirname(found.origin), pattern)) if found and found.origin else []

wheels = inside("ensurepip", "_bundled/pip-*.whl") + glob.glob("/usr/share/python*-wheels/pip-*.whl")
pips = inside("pip", "__pip-runner__.py") + [f"{wheel}/pip" for wheel in wheels] + [""]
for name, value in {"python": sys.executable, "pip": pips[0], "architecture": platform.machine()}.items():
    print(f"gpufleet:{name}={value}")
PYTHON
}

# build, python, pip, the folder of what was sent, pip's arguments. The running shim is not touched.
install() {
    enter
    name=$1 venv=$base/builds/$1 python=$2 pip=$3 incoming=$4
    shift 4
    trap 'rm -rf "$incoming"' EXIT
    is_usable "$name" && return
    rm -rf "$venv"
    # Readable by all, for the sake of --probe-user. Without pip, as Debian packages ensurepip apart.
    umask 022
    chmod 755 "$base" "$base/builds"
    if ! {
        "$python" -I -m venv --without-pip "$venv" &&
            "$venv/bin/python" -I "$pip" install --quiet --no-input --no-compile --no-warn-script-location \
                --disable-pip-version-check --no-user --only-binary :all: --retries 2 "$@" &&
            "$venv/bin/python" -I -c 'import gpufleet_cli.commands.serve, gpufleet_shim.app'
    } >install.log 2>&1; then
        rm -rf "$venv"
        reason=$(grep -m 1 -e '^ERROR: No matching' -e '^ERROR: Could not install' install.log || tail -n 1 install.log)
        fail "The shim could not be installed: ${reason#ERROR: }. See $base/install.log on the host. \
Where its package index is out of reach, --wheels DIR must hold every dependency."
    fi
    : >"$venv/ready"
}

# build, then the arguments of `gpufleet`
gpufleet() {
    venv=$base/builds/$1
    shift
    "$venv/bin/python" -I "$venv/bin/gpufleet" "$@" --state-dir "$state"
}

# build
request_certificate() {
    enter
    if ! is_running && [ -f "$state/shim.lock" ] && has flock && ! flock -n "$state/shim.lock" true; then
        fail "A shim that apply did not install is using $state. Stop it and apply again, or keep it and \
add it with \`gpufleet host add\`."
    fi
    reply=$(gpufleet "$1" join request -o json) && say reply "$(printf %s "$reply" | tr -d '\n')"
}

# build, certificates
store_certificates() {
    enter
    printf %s "$2" | gpufleet "$1" join complete -
}

# build, the port to try first, the ports to pass over
free_port() {
    choose_folders
    venv=$base/builds/$1
    shift
    "$venv/bin/python" -I - "$@" <<'PYTHON'
import socket, sys

first, *taken = map(int, sys.argv[1:])
for port in (port for port in [first, *range(7412, 65536)] if port not in taken):
    try:
        socket.create_server(("", port)).close()
    except OSError:
        continue
    print(f"gpufleet:port={port}")
    break
PYTHON
}

# Sets `scope` for systemctl, or leaves it empty. Units belong to the account, and so to its real home.
find_systemd() {
    scope=
    case $(systemctl is-system-running 2>/dev/null) in running | degraded | starting) ;; *) return 0 ;; esac
    [ "$(getent passwd "$(id -u)" | cut -d : -f 6)" = "$HOME" ] || return 0
    if [ "$(id -u)" = 0 ]; then
        scope=--system target=multi-user.target
    elif systemctl --user show-environment >/dev/null 2>&1; then
        scope=--user target=default.target
    fi
}

stop() {
    if [ -n "$scope" ] && [ -f "$unit" ]; then systemctl "$scope" stop "$unit" 2>/dev/null; fi
    for signal in TERM KILL; do
        is_running && kill -s "$signal" "$pid"
        for _ in $(seq 150); do
            is_running || break
            sleep 0.1
        done
    done
    rm -f shim.pid
}

launch_with_systemd() {
    cat >"$unit" <<UNIT
[Unit]
Description=gpufleet shim
${machine_id:+ConditionHost=$machine_id}

[Service]
ExecStart=/bin/sh "$(printf %s "$base/run" | sed 's/["\]/\\&/g; s/[%$]/&&/g')"
Restart=always
RestartSec=5

[Install]
WantedBy=$target
UNIT
    chmod 644 "$unit"
    systemctl "$scope" enable "$base/$unit" && systemctl "$scope" daemon-reload && systemctl "$scope" start "$unit" || return
    if [ "$scope" = --user ] && [ "$(loginctl show-user "$(id -u)" --property Linger)" != Linger=yes ]; then
        loginctl --no-ask-password enable-linger ||
            say warning "The shim will stop at logout. To keep it, run \`sudo loginctl enable-linger $(id -un)\` there."
    fi
}

# Succeeds once the shim answers.
launch() {
    if [ -z "$scope" ] || ! launch_with_systemd; then
        scope=
        say warning "The shim runs detached, without systemd. After a reboot, apply again to start it."
        $(command -v setsid) nohup sh "$base/run" >shim.log 2>&1 9<&- &
    fi
    for _ in $(seq 600); do
        if [ -s shim.pid ] && read -r pid <shim.pid && ! grep -qs . "/proc/$pid/cmdline"; then
            # While a process changes programs, it has no command line for a moment.
            sleep 0.1
            grep -qs . "/proc/$pid/cmdline" || return 1
        fi
        is_running && answers && return
        sleep 0.1
    done
    return 1
}

answers() {
    (cd "$state" && "$venv/bin/python" -IS -c 'import _socket as s; s.socket(s.AF_UNIX).connect("shim.sock")') 2>/dev/null
}

quote() { printf "'%s' " "$(printf %s "$1" | sed "s/'/'\\\\''/g")"; }

# build, the record for `probe`, the shim's flags. If the new shim does not come up, the old one is put back.
start() {
    enter
    name=$1 venv=$base/builds/$1 record=$2
    shift 2
    find_systemd
    {
        echo "cd $(quote "$base")&& echo \$\$ >shim.pid"
        echo "export PATH=$(quote "$PATH")"
        printf 'exec '
        for word in "$venv/bin/python" -I "$venv/bin/gpufleet" shim --state-dir "$state" "$@"; do quote "$word"; done
        echo
    } >run.new || fail "Cannot write to $base."
    stop
    if [ -f run ]; then mv run run.old; fi
    mv run.new run
    if ! launch; then
        reason=$(if [ -n "$scope" ]; then journalctl "$scope" -u "$unit" -o cat -n 20 | grep Error; else cat shim.log; fi | tail -n 1)
        stop
        if [ -f run.old ] && mv run.old run && launch; then outcome=" The earlier shim runs again."; else withdraw; fi
        fail "The shim did not start: ${reason#Error: }${outcome:-}"
    fi
    printf '%s\n' "$record" >installed
    rm -rf run.old incoming.*
    for each in builds/*; do [ "$each" = "builds/$name" ] || rm -rf "$each"; done
}

withdraw() {
    stop
    if [ -n "$scope" ] && [ -f "$unit" ]; then systemctl "$scope" disable "$unit" && systemctl "$scope" daemon-reload; fi
    rm -f "$unit" run
}

# The rest of the state folder stays, as an inventory may share it.
uninstall() {
    enter
    find_systemd
    withdraw
    rm -f "$state/shim.key" "$state/shim.crt" "$state/shim-authority.crt"
    # The other machines of a shared home know their folders by this file.
    find "$base" -mindepth 1 -maxdepth 1 ! -name machine -exec rm -rf {} +
    set -- "$base"-*
    [ -d "$1" ] || rm -rf "$base"
}
