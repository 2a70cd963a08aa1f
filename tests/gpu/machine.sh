#!/bin/sh
# Usage, in a mount namespace of its own: machine.sh PCI_VENDOR COMMAND...
#
# Runs a command with the files that Linux has for one GPU of that vendor, and for no other.
set -eu
vendor=$1
shift
mount -t tmpfs none /sys/class
dev=/sys/class/dev
mkdir -p $dev/dri $dev/shm /sys/class/drm/renderD128/device
for file in null zero urandom; do
  touch $dev/$file
  mount --bind /dev/$file $dev/$file
done
echo "$vendor" >/sys/class/drm/renderD128/device/vendor
touch $dev/dri/renderD128
case $vendor in
0x10de) touch $dev/nvidia0 $dev/nvidiactl ;;
0x1002) touch $dev/kfd ;;
esac
mount --rbind $dev /dev
exec "$@"
