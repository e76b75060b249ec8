//! Two hosts over a real sshd, and runs that are ended at random moments.

use std::time::Duration;

use nix::sys::signal::Signal;
use test_tag::tag;

use super::devices::Hosts;
use crate::support::{Running, descendants, eventually, provided, signal};

const RUN: &str = "hookbench run --dev data --peer peer --ssh-config ssh_config";

/// Host 1's sshd, reached from host 0 as `peer` over the test link or as `aside` over the other.
fn sshd(hosts: &Hosts) -> Running {
    let scratch = &hosts.scratch;
    let path = |name| hosts.scratch.path(name).display().to_string();
    scratch.sh("mkdir tmp && ssh-keygen -q -N '' -t ed25519 -f host_key && ssh-keygen -q -N '' -t ed25519 -f key").ok();
    let search = format!("{}:/usr/bin:/bin", provided("netperf/usr/bin").display());
    let environment = format!(
        "\"PATH={search}\" TMPDIR={} HOOKBENCH_JOURNAL={}",
        path("tmp"),
        path("journal")
    );
    let access = format!(
        "HostKey {}\nAuthorizedKeysFile {}\nStrictModes no\nPidFile none\n",
        path("host_key"),
        path("key.pub")
    );
    scratch.write("sshd_config", format!("{access}SetEnv {environment}\n"));
    let common = format!(
        "IdentityFile {}\nStrictHostKeyChecking no\nUserKnownHostsFile /dev/null\nLogLevel ERROR\n",
        path("key")
    );
    scratch.write(
        "ssh_config",
        format!(
            "Host peer\nHostName 198.19.1.2\nHost aside\nHostName 198.19.2.2\nHost *\n{common}"
        ),
    );
    // Accounts of its own keep the machine's users and their profiles out of it.
    scratch.write(
        "passwd",
        format!(
            "root:*:0:0::{}:/bin/sh\nsshd:*:65534:65534::/:/bin/false\n",
            path("tmp")
        ),
    );
    scratch.write("shadow", "root:*:::::::\n");
    let private = "mount --bind passwd /etc/passwd && mount --bind shadow /etc/shadow && mount -t tmpfs -o mode=755 none /run && mkdir /run/sshd";
    let start = format!("{private} && exec \"$0\" -D -e -f sshd_config");
    let sshd = hosts.start(
        1,
        &format!(
            "unshare -m sh -c '{start}' '{}'",
            provided("sshd/usr/sbin/sshd").display()
        ),
    );
    eventually("sshd", || hosts.on(1, "ss -ltn").says(":22 ").then_some(()));
    sshd
}

#[tag(root, serial)]
#[test]
fn a_two_host_run_gives_the_full_table_and_leaves_both_as_they_were() {
    let hosts = Hosts::new();
    let _sshd = sshd(&hosts);
    let before = [0, 1].map(|host| hosts.state(host));
    let figures = hosts
        .on(
            0,
            &format!("{RUN} --offloads wire --rounds 3 --format csv -o two.json"),
        )
        .figures();
    figures.case("generator=netperf").assert_copies();
    assert!(
        figures.get("cls_bpf", "sender entry n") > 0.0 && figures.get("none", "rate pps") > 0.0
    );
    let report = hosts.scratch.hookbench("report two.json").exits(
        0,
        &[
            "linearization cost",
            "diff is from",
            "peer kernel:",
            "--peer PEER",
        ],
    );
    assert!(!report.says("198.19"));

    let figures = hosts
        .on(
            0,
            &format!("{RUN} --traffic xsk,udp-rr --generator builtin --rounds 3 --format csv"),
        )
        .figures();
    assert!(
        figures.case("traffic=xsk").get("cls_bpf", "entry n") > 0.0
            && figures.case("traffic=udp-rr").get("none", "sender rtt n") > 0.0
    );
    assert!(figures.rows.iter().all(|row| &row[4] != "oneway"));
    let figures = hosts
        .on(
            0,
            &format!("{} --count 5000 --format csv", RUN.replace(" run ", " tx ")),
        )
        .figures();
    assert_eq!(
        ["xsk-copy", "udp", "packet"].map(|mode| figures.get(mode, "packets received")),
        [5000.0; 3]
    );
    assert!(
        hosts
            .scratch
            .sh("hookbench report hookbench-tx-*.json")
            .says("takes a receive queue")
    );
    hosts
        .on(0, &format!("{RUN} --program drop --traffic xsk"))
        .expect(1, &["the SSH session"]);
    assert_eq!([0, 1].map(|host| hosts.state(host)), before);
    assert_eq!(hosts.scratch.sh("find tmp journal -mindepth 1").ok(), "");
}

#[tag(root, serial)]
#[test]
fn awkward_names_reach_the_peer_as_plain_text() {
    let hosts = Hosts::new();
    let _sshd = sshd(&hosts);
    let scratch = &hosts.scratch;
    let name = "a b'c\"d;$(touch owned)`touch owned`";
    let quoted = |suffix: &str| {
        shell_words::quote(&scratch.path(&format!("{name}{suffix}")).to_string_lossy()).into_owned()
    };
    scratch.compile("wait", "-g");
    scratch
        .sh(&format!(
            "mv wait.o {} && ln -s $(command -v hookbench) {}",
            quoted(".o"),
            quoted("")
        ))
        .ok();
    hosts
        .on(1, "ip link property add dev data altname '$(a);b'")
        .ok();
    let options = format!(
        "--rounds 2 --hooks cls_bpf --program {} --peer-binary {} --peer-dev '$(a);b'",
        quoted(".o"),
        quoted("")
    );
    hosts
        .on(0, &format!("{RUN} {options}"))
        .expect(0, &[&format!("program={name}.o")]);

    scratch.write(
        "bin/ssh",
        "#!/bin/sh\nprintf '[%s]' \"$@\" | head -c 300 >&2; exit 255\n",
    );
    scratch.sh("chmod +x bin/ssh").ok();
    let host = format!("-oProxyCommand={name}");
    let run = format!(
        "env PATH=\"$PWD/bin:$PATH\" hookbench run --dev data --peer={}",
        shell_words::quote(&host)
    );
    hosts.on(0, &run).expect(1, &[&format!("[--][{host}]")]);
    assert_eq!(scratch.sh("find . -name owned").ok(), "");
}

const FAULTS: [&str; 8] = [
    "SIGINT",
    "SIGTERM",
    "SIGKILL",
    "link down",
    "device deleted",
    "netserver killed",
    "ssh killed",
    "disk full",
];

/// HOOKBENCH_FAULT_RUNS asks for more than one run of each fault.
#[tag(root, serial)]
#[test]
fn however_a_run_ends_the_devices_and_earlier_results_are_whole() {
    let hosts = Hosts::new();
    let sshd = sshd(&hosts);
    let scratch = &hosts.scratch;
    let mut rng = fastrand::Rng::with_seed(10);
    scratch.compile("twins", "-g");
    let add_theirs = || {
        hosts.on(1, "sh -c 'tc qdisc add dev data clsact && tc filter add dev data ingress prio 1 protocol arp bpf bytecode \"1,6 0 0 0\"'").ok()
    };
    add_theirs();
    let run = format!(
        "{} --offloads wire --mtu 1400 -o result.json",
        RUN.replace("peer peer", "peer aside")
    );
    hosts.on(0, &format!("{run} --rounds 2")).ok();

    for turn in
        0..std::env::var("HOOKBENCH_FAULT_RUNS").map_or(FAULTS.len(), |runs| runs.parse().unwrap())
    {
        let fault = FAULTS[turn % FAULTS.len()];
        let mut before = [0, 1].map(|host| hosts.state(host));
        let earlier = std::fs::read(scratch.path("result.json")).unwrap();
        // The small disk holds the earlier result and little more.
        let small_disk = format!(
            "unshare -m sh -c 'mkdir -p small && mount -t tmpfs -o size={} none small && cp result.json ssh_config small && cd small \
             && {{ \"$@\"; code=$?; cp result.json ..; exit $code; }}' sh",
            earlier.len() + 12_288
        );
        let running = hosts.start(
            0,
            &if fault == "disk full" {
                format!("{small_disk} {run} --rounds 8")
            } else {
                format!("{run} --duration 60s")
            },
        );
        std::thread::sleep(Duration::from_millis(rng.u64(50..2500)));
        let child = |name| eventually(name, || descendants(running.id(), name).pop());
        match fault {
            "link down" => drop(hosts.on(rng.usize(..2), "ip link set data down").ok()),
            "device deleted" => drop(hosts.on(0, "ip link del data").ok()),
            "netserver killed" => signal(child("netserver"), Signal::SIGKILL),
            "ssh killed" => signal(child("ssh"), Signal::SIGKILL),
            "disk full" => {}
            name => signal(running.id(), name.parse().unwrap()),
        }
        let outcome = running.finish();
        assert!(
            outcome.code == Some(1) && outcome.says("error: ") || fault == "SIGKILL",
            "{fault}: {outcome:?}"
        );
        eventually("the peer to end", || {
            descendants(sshd.id(), "").is_empty().then_some(())
        });
        eventually("the peer to tidy up", || {
            scratch.sh("ls tmp").ok().is_empty().then_some(())
        });
        match fault {
            "SIGKILL" => drop(hosts.on(0, "hookbench doctor --repair").ok()),
            "link down" => {
                (0..2).for_each(|host| drop(hosts.on(host, "ip link set data up").ok()));
                hosts.wait_until_up("data");
            }
            "device deleted" => {
                hosts.link("data", 1);
                add_theirs();
                before = [0, 1].map(|host| hosts.state(host));
            }
            _ => {}
        }
        assert_eq!(
            [0, 1].map(|host| hosts.state(host)),
            before,
            "turn {turn}, {fault}: {outcome:?}"
        );
        assert_eq!(
            scratch
                .sh("find journal -type f; find . -name '.hookbench*'")
                .ok(),
            "",
            "turn {turn}, {fault}"
        );
        assert!(
            outcome.says("saved the")
                || std::fs::read(scratch.path("result.json")).unwrap() == earlier,
            "{fault}"
        );
        scratch.hookbench("report result.json").ok();
    }
}
