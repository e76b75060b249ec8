//! A real daemon's program. Where the kernel has freplace, libxdp puts it behind its dispatcher.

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
