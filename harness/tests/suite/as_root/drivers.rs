//! Real drivers on emulated NICs: through `vm --nic`, and with a shell in the guest.

use std::fs;

use test_tag::tag;

use crate::support::{Figures, Scratch, provided, repository, side_by_side};

pub fn vm(nics: &str) -> String {
    format!(
        "vm --kernel '{}' --nic {nics} --format csv -o result.json",
        provided("generic-kernel").display()
    )
}

#[track_caller]
fn assert_nearly_all_timed(figures: &Figures, arm: &str) {
    let arrived = figures.get(arm, "skbs arrived");
    assert!(
        arrived > 20.0 && figures.get(arm, "entry n") >= 0.99 * arrived,
        "{arm}"
    );
}

#[tag(root, serial, guest)]
#[test]
fn every_model_gives_the_full_table() {
    side_by_side(["igb,e1000e", "virtio-net,vmxnet3"], |nics| {
        let scratch = Scratch::new();
        let all = scratch
            .hookbench(&format!(
                "{} -- run --traffic udp-stream --rounds 2",
                vm(nics)
            ))
            .figures();
        assert!(!all.stderr.contains("tainted"), "{}", all.stderr);
        assert!(all.rows.iter().all(|row| !["ns", "1/s"].contains(&&row[9])));
        for nic in nics.split(',') {
            let figures = all.case(&format!("nic={nic}"));
            for arm in ["xdpgeneric", "cls_bpf", "tcx"] {
                assert_nearly_all_timed(&figures, arm);
                // Without the marker about as many arrive, counted by another program.
                let timed = figures.get(arm, "entry n") / figures.get(arm, "packets received");
                assert!((0.5..1.5).contains(&timed), "{nic} {arm} {timed}");
            }
            assert!(figures.get("none", "cost per_packet") > 0.0);
            // Without the softirqs that interrupt an idle CPU, igb's comes to about 11,600.
            let whole = figures.get("cls_bpf", "cost per_packet");
            assert!(whole > 12_500.0, "{nic} {whole}");
            assert_eq!(
                figures.find("xdpdrv", "cost per_packet").is_some(),
                nic != "e1000e",
                "{nic}"
            );
            assert_eq!(figures.share("xdpgeneric", "skbs copied"), 1.0, "{nic}");
        }
        scratch
            .hookbench("report result.json")
            .expect(0, &["Generic XDP copies in every case", "B headroom"]);
    });
}

/// What one of the scripts in `tests/guest` left.
pub struct Guest(pub Scratch);

impl Guest {
    /// Each port is a device and its backend. The taps `t0` and `t1` are bridged, and so are
    /// `t2` and `t3`, in a namespace around QEMU.
    fn boot(script: &str, modules: &str, ports: &[(&str, &str)]) -> Self {
        Self::boot_with("", "", script, modules, ports)
    }

    /// With variables for `boot`, and more arguments for QEMU.
    pub fn boot_with(
        variables: &str,
        machine: &str,
        script: &str,
        modules: &str,
        ports: &[(&str, &str)],
    ) -> Self {
        let mut arguments = machine.to_string();
        for (port, (device, backend)) in ports.iter().enumerate() {
            arguments += &format!(
                " -netdev {backend},id=n{port} -device pcie-root-port,id=b{port},chassis={} \
                 -device {device},netdev=n{port},bus=b{port},romfile=",
                port + 1
            );
        }
        let taps = "echo 1 > /proc/sys/net/ipv6/conf/default/disable_ipv6; \
            for b in 0 1; do ip link add b$b up type bridge mcast_snooping 0; done; \
            for t in 0 1 2 3; do ip tuntap add t$t mode tap vnet_hdr; ip link set t$t up master b$((t / 2)); done";
        let folder = repository().join("harness/tests/guest");
        let (folder, kernel) = (folder.display(), provided("generic-kernel"));
        let scratch = Scratch::with_object("differences");
        scratch.sh("mkdir given; mv differences.o given").ok();
        scratch.sh(&format!(
            "exec env {variables} unshare -n sh -ec '{taps}; exec \"$@\"' sh '{folder}/boot' '{}' '{folder}/{script}' '{modules}' {arguments}",
            kernel.display()
        )).ok();
        Self(scratch)
    }

    /// Every step must leave the devices as they were, and the kernel without a complaint.
    #[track_caller]
    pub fn step(&self, name: &str, code: i32, phrases: &[&str]) {
        assert_eq!(
            fs::read_to_string(self.0.path(&format!("{name}.harm"))).unwrap(),
            "",
            "{name}"
        );
        self.0
            .sh(&format!(
                "cat {name}.out {name}.err; exit $(cat {name}.code)"
            ))
            .expect(code, phrases);
    }

    #[track_caller]
    fn figures(&self, name: &str) -> Figures {
        self.step(name, 0, &[]);
        self.0
            .hookbench(&format!("report {name}.json --format csv"))
            .figures()
    }
}

#[tag(root, serial, guest)]
#[test]
fn drivers_are_left_as_they_were_and_the_kernel_never_warns() {
    side_by_side([intel_and_vmware as fn(), virtio], |test| test());
}

fn intel_and_vmware() {
    let hubs = [
        ("igb", "hubport,hubid=0"),
        ("e1000e", "hubport,hubid=1"),
        ("vmxnet3", "hubport,hubid=2"),
    ];
    let ports: Vec<_> = hubs.into_iter().flat_map(|port| [port; 2]).collect();
    let guest = Guest::boot(
        "drivers.sh",
        "igb e1000e vmxnet3 8021q esp4_offload",
        &ports,
    );

    assert!(guest.figures("igb").get("xdpdrv", "packets received") > 0.0);
    assert_eq!(
        guest
            .figures("zero-copy")
            .get("xsk-zerocopy", "packets received"),
        600.0
    );
    assert_eq!(
        guest.figures("e1000e").get("xdpgeneric", "length max"),
        1414.0
    );
    guest.step(
        "vmxnet3",
        0,
        &[
            "none and cls_bpf had: tso gso gro lro",
            "xdpgeneric had: tso gso gro sg",
        ],
    );
    guest.step(
        "killed",
        0,
        &[
            "turned rx-lro on again",
            "set the MTU from 1400 back to 1500",
        ],
    );
    for name in ["attach-lro", "attach-forced"] {
        guest.step(
            name,
            0,
            &[
                "Turned off rx-lro and rx-gro.",
                "still on: 0.",
                "turned rx-lro on again",
            ],
        );
    }
    guest.step(
        "attach-lifeline",
        1,
        &[
            "turning off rx-lro",
            "may reset the link",
            "the default route",
        ],
    );
    guest.step(
        "offloads-lifeline",
        1,
        &[
            "--offloads may reset the link",
            "the default route",
            "--force",
        ],
    );
    guest.step(
        "checksum-lifeline",
        1,
        &["--checksum may reset the link", "the default route"],
    );
    guest.step("esp", 0, &["Turned off rx-gro.", "turned rx-gro on again"]);
    for (name, under_both) in [
        ("nic-strips", "passed passed"),
        ("peer-keeps-tag-aside", "passed passed"),
        ("nic-strips-nothing", "dropped dropped"),
        ("peer-inserts-tag", "dropped dropped"),
    ] {
        guest.step(name, 0, &[under_both]);
    }
    guest.step(
        "lifeline",
        1,
        &["may reset the link", "the default route", "--force"],
    );
}

fn virtio() {
    let tap = |number| format!("tap,ifname=t{number},script=no,downscript=no");
    let taps = [0, 1, 2, 3].map(tap);
    let (plain, fixed) = ("virtio-net-pci", "virtio-net-pci,ctrl_guest_offloads=off");
    let ports = [
        (plain, "hubport,hubid=0"),
        (plain, "hubport,hubid=0"),
        (plain, &taps[0]),
        (plain, &taps[1]),
        (fixed, &taps[2]),
        (fixed, &taps[3]),
    ];
    let guest = Guest::boot("virtio.sh", "virtio_pci virtio_net 8021q bonding", &ports);

    guest.step(
        "hardware-gro",
        0,
        &[
            "none and cls_bpf had: tso gso gro hw-gro",
            "xdpgeneric had: tso gso gro sg",
        ],
    );
    guest.step(
        "fixed",
        1,
        &["rx-gro-hw fixed on", "would make the kernel warn"],
    );
    guest.step(
        "attach-hardware-gro",
        0,
        &[
            "Turned off rx-gro-hw and rx-gro.",
            "turned rx-gro-hw on again",
        ],
    );
    guest.step(
        "attach-fixed",
        1,
        &["the export needs rx-gro-hw off", "won't change"],
    );
    guest.step("native", 0, &["XDP in driver mode"]);
    guest.step("vlan", 0, &["the way up through vlan"]);
    guest.step("bond", 0, &["the way up through bond"]);
    for name in ["hardware-gro", "wire", "vlan", "bond"] {
        let figures = guest.figures(name);
        for arm in ["xdpgeneric", "cls_bpf"] {
            let seen = figures.get(arm, "skbs seen");
            assert!(
                seen >= 0.99 * figures.get(arm, "skbs arrived") - 2.0,
                "{name} {arm}"
            );
            // A merged skb counts as its frames, though virtio's host doesn't say how many.
            let frame_bytes = figures.get(arm, "rate bps") / figures.get(arm, "rate pps") / 8.0;
            assert!(frame_bytes < 1600.0, "{name} {arm} {frame_bytes}");
        }
    }
    assert!(guest.figures("hardware-gro").get("cls_bpf", "length max") > 3000.0);
    assert!(guest.figures("wire").get("cls_bpf", "length max") <= 1514.0);

    // The IP header of these lies in a fragment.
    let figures = guest.figures("matching");
    for arm in ["xdpgeneric", "cls_bpf"] {
        assert!(figures.get(arm, "skbs nonlinear") > 0.0);
        assert!(
            figures.get(arm, "skbs seen") >= 0.99 * figures.get(arm, "skbs arrived") - 2.0,
            "{arm}"
        );
    }
    guest.step("other", 1, &["zero samples"]);
}
