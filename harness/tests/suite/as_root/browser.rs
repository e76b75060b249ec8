//! The HTML page in Chromium, inside a network namespace of its own.

use crate::support::{Scratch, repository};

/// Presses the buttons, and writes what it then finds into the page's title.
const PROBE: &str = r#"<script>
let copied, saved;
navigator.clipboard.writeText = async (text) => { copied = text; };
URL.createObjectURL = (blob) => { saved = blob; return "data:,"; };
HTMLAnchorElement.prototype.click = () => {};
document.querySelector("button.save").click();
document.getElementById("copy").click();
document.title = JSON.stringify({
  copied, saved: saved.size > 1000, first: document.querySelector("section p").className,
  plots: document.querySelectorAll("svg").length, injected: document.querySelectorAll("img").length,
  requests: performance.getEntriesByType("resource").length,
  fits: document.documentElement.scrollWidth <= innerWidth,
});
</script>"#;

#[test]
fn the_page_works_in_a_browser_at_any_width() {
    let scratch = Scratch::with_sample();
    scratch
        .sh("sed -i 's/\"program\":\"pass\"/\"program\":\"<img src=x>\"/' result.json")
        .ok();
    let mut commands = vec![
        "report result.json".to_string(),
        "compare result.json result.json".into(),
    ];
    commands.extend(
        ["tx", "skip-validation"]
            .map(|name| format!("report '{}/results/{name}.json.gz'", repository().display())),
    );
    for (command, width) in commands.iter().zip([500, 1400, 500, 1400]) {
        scratch.write(
            "page.html",
            scratch.hookbench(&format!("{command} --format html")).ok() + PROBE,
        );
        let sandbox = if nix::unistd::geteuid().is_root() {
            "--no-sandbox"
        } else {
            ""
        };
        let quiet = "--disable-gpu --disable-background-networking --disable-component-update --no-first-run --user-data-dir=profile";
        let dom = scratch.sh(&format!("unshare -n ${{CHROMIUM:-chromium}} --headless {sandbox} {quiet} --window-size={width},900 --dump-dom page.html")).ok();
        let title = dom
            .split_once("<title>")
            .and_then(|(_, rest)| rest.split_once("</title>"))
            .unwrap()
            .0;
        let found: serde_json::Value =
            serde_json::from_str(&html_escape::decode_html_entities(title)).unwrap();
        assert_eq!(found["copied"], scratch.hookbench(command).ok());
        let expected = serde_json::json!({"saved": true, "first": "advice", "injected": 0, "requests": 0, "fits": true});
        assert!(
            expected
                .as_object()
                .unwrap()
                .iter()
                .all(|(name, value)| found[name] == *value)
                && found["plots"].as_u64() > Some(0),
            "{command}: {found}"
        );
    }
}
