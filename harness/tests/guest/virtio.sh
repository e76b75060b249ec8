# All are virtio-net. eth0 and eth1 are on a hub, so they have no offloads. eth2 and eth3 are on
# taps, and so are eth4 and eth5, whose hardware GRO is fixed on.
for port in 0 1 2 3 4 5; do ip link set "eth$port" up; done
settle
run="hookbench run --rounds 2 --hooks none,xdpgeneric,cls_bpf"

step hardware-gro $run --dev eth2 --loop eth3 -o hardware-gro.json
step wire $run --dev eth2 --loop eth3 --offloads wire -o wire.json
step fixed $run --dev eth4 --loop eth5
step native hookbench run --rounds 2 --hooks xdpdrv --traffic udp-stream --dev eth2 --loop eth3

hookbench export tx -o tx.o >/dev/null
on_and_off() {
	hookbench attach tx.o --dev "$1" && hookbench detach tx.o --dev "$1"
}
step attach-hardware-gro on_and_off eth2
step attach-fixed on_and_off eth4

ip link add link eth0 name vlan0 type vlan id 5
ip link add link eth1 name vlan1 type vlan id 5
ip link set vlan0 up
ip link set vlan1 up
settle
step vlan $run --dev vlan0 --loop vlan1 -o vlan.json

ip link add bond0 type bond mode active-backup
ip link set eth2 down
ip link set eth2 master bond0
ip link set bond0 up
settle
step bond $run --dev bond0 --loop eth3 --offloads wire -o bond.json

# Without GRO, nothing pulls a large frame's IP header out of its fragments.
ethtool -K eth0 gro off
ip netns add far
ip link set eth1 netns far
ip address add 10.0.0.1/24 dev eth0
ip -n far address add 10.0.0.2/24 dev eth1
ip -n far link set eth1 up
settle
large="ping -q -i 0.001 -c 30000 -s 1472 10.0.0.2"
step matching $run --dev eth0 --filter icmp --traffic-cmd "$large" -o matching.json
step other $run --dev eth0 --filter udp --traffic-cmd "$large"
