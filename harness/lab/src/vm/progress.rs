//! A guest's progress, which reaches the host as lines on its console.

use hookbench_base::terminal;

const PREFIX: &str = "hookbench progress: ";

/// In the guest. The writing takes instructions, so it is not for a guest that measures.
pub fn report(share: f64, doing: String) {
    terminal::note(format_args!("{PREFIX}{share:.3} {doing}"));
}

/// The latest report. The console's last line may be unfinished.
pub(super) fn latest(console: &str) -> Option<(f64, &str)> {
    let (finished, _) = console.rsplit_once('\n')?;
    finished.lines().rev().find_map(|line| {
        let (share, doing) = line.strip_prefix(PREFIX)?.split_once(' ')?;
        Some((share.parse().ok()?, doing.trim_end()))
    })
}

/// The rest of the console, which the reports must not push out of an error message.
pub(super) fn without_reports(console: &str) -> String {
    let lines = console.split_inclusive('\n');
    lines.filter(|line| !line.starts_with(PREFIX)).collect()
}

#[test]
fn reports_are_told_from_the_rest_of_the_console() {
    let console = format!("{PREFIX}0.000 a\r\n{PREFIX}0.250 b c\r\nOops\r\n{PREFIX}0.300 unfini");
    assert_eq!(latest(&console), Some((0.25, "b c")));
    assert_eq!(latest("booting\r\n"), None);
    assert_eq!(without_reports(&console), "Oops\r\n");
}
