//! What `--maps-from` needs of the kernel. Where that has freplace, libxdp puts xdp-filter behind its dispatcher.

use libbpf_rs::{MapCore, MapFlags, MapHandle};
use test_tag::tag;

use super::super::host::*;

#[tag(root, serial)]
#[test]
fn xdp_filter_is_measured_with_its_live_rules() {
    let host = Host::new();
    host.load_xdp_filter(40002);
    assert_eq!(host.delivered(&udp_frame(40002, 100), 40002), None);
    let options = "xdpfilt_alw_udp.o --maps-from wire";
    let run = format!("run --program {options} --hooks cls_bpf --traffic udp-stream");
    let figures = host.scratch.measure(&format!("{run} --generator builtin"));
    assert_eq!(figures.share("cls_bpf", "verdicts drop"), 1.0);
    let taken = ["maps from xdpfilt_alw_udp (id ", "filter_ports (1 entry)"];
    let report = host.scratch.hookbench("report result.json --format mail");
    report.expect(0, &taken);
    let other = host
        .scratch
        .hookbench("check xdpfilt_dny_udp.o --maps-from wire");
    other.expect(1, &["isn't xdpfilt_alw_udp (id "]);
}

#[tag(root, serial)]
#[test]
fn a_huge_array_is_read_whole() {
    let host = Host::new();
    host.sh("bpftool prog loadall sparse.o /sys/fs/bpf/live pinmaps /sys/fs/bpf/maps");
    let ring = MapHandle::from_pinned_path("/sys/fs/bpf/maps/ring").unwrap();
    for index in [0u32, 1023, 3072, 200_000] {
        ring.update(&index.to_ne_bytes(), &[0, 0, 0, 1], MapFlags::ANY)
            .unwrap();
    }
    let checked = host
        .scratch
        .hookbench("check sparse.o --maps-from /sys/fs/bpf/live/sparse");
    checked.finds_no_difference(&["verdicts: drop 20 (of", "ring (4 entries)"]);
}
