#!/bin/sh
# A stand-in for adb. The device is this machine, and its state is the files beside this script.
here=$(dirname "$0")
case $1 in
devices)
    printf '* daemon started successfully\nList of devices attached\n'
    exec cat "$here/devices" ;;
-s) ;;
*) exit 64 ;;
esac
echo "$2" >"$here/serial"
action=$3
shift 3
case $action in
shell)
    # Like adb, join the words and quote nothing. The device knows none of our variables.
    cd / && exec env -i PATH="$here/system:$PATH" LD_LIBRARY_PATH="$here/vendor" sh -c "$*" ;;
push)
    basename "$2" >>"$here/pushed"
    mkdir -p "$(dirname "$2")" && rm -f "$2"
    if [ "$(basename "$2")" = "$(cat "$here/does-not-fit" 2>/dev/null)" ]; then
        head -c 100 "$1" >"$2"
        echo "adb: error: failed to copy '$1' to '$2': remote write failed: No space left on device"
        exit 1
    fi
    cat "$1" >"$2" ;;
*) exit 64 ;;
esac
