//! The HTML page in Chromium, inside a network namespace of its own.

use serde_json::{Value, json};
use test_tag::tag;

use crate::support::{Scratch, repository};

const HEIGHT: u32 = 800;

/// Measures the page, unfolds it, presses the buttons, and writes what it finds into the title.
const PROBE: &str = r#"<script>
let copied, saved;
navigator.clipboard.writeText = async (text) => { copied = text; };
URL.createObjectURL = (blob) => { saved = blob; return "data:,"; };
HTMLAnchorElement.prototype.click = () => {};
const all = (selector) => [...document.querySelectorAll(selector)];
const tableEnd = document.querySelector("table").getBoundingClientRect().bottom;
const plotStart = document.querySelector("svg").getBoundingClientRect().top;
const firstPlot = document.querySelector(".plots figcaption").textContent;
const unfoldedPlots = all("svg").filter((plot) => !plot.closest("details")).length;
for (const part of all("details")) part.open = true;
document.querySelector("button.save").click();
document.getElementById("copy").click();
parent.document.title = JSON.stringify({
  copied, tableEnd, plotStart, firstPlot, unfoldedPlots,
  width: innerWidth,
  saved: saved.size > 1000,
  first: document.querySelector("section p").className,
  contents: all("nav a").filter((link) => document.querySelector(link.hash)).length,
  injected: all("img").length,
  requests: performance.getEntriesByType("resource").length,
  clipped: all("html, .scroll, pre, td").filter((box) => box.scrollWidth > box.clientWidth + 1).map((box) => box.outerHTML.slice(0, 200)),
});
</script>"#;

/// Chromium has no window as narrow as a phone, so the page is in a frame of the wanted size.
fn inspect(scratch: &Scratch, command: &str, width: u32) -> Value {
    let page = scratch.hookbench(&format!("{command} --format html")).ok() + PROBE;
    let page = html_escape::encode_double_quoted_attribute(&page);
    scratch.write(
        "page.html",
        format!("<title></title><iframe width={width} height={HEIGHT} srcdoc=\"{page}\"></iframe>"),
    );
    let sandbox = if nix::unistd::geteuid().is_root() {
        "--no-sandbox"
    } else {
        ""
    };
    let quiet = "--disable-gpu --disable-background-networking --disable-component-update --no-first-run --user-data-dir=profile";
    let dom = scratch
        .sh(&format!(
            "unshare -n ${{CHROMIUM:-chromium}} --headless {sandbox} {quiet} --dump-dom page.html"
        ))
        .ok();
    let title = dom
        .split_once("<title>")
        .and_then(|(_, rest)| rest.split_once("</title>"))
        .unwrap()
        .0;
    let found: Value = serde_json::from_str(&html_escape::decode_html_entities(title)).unwrap();

    assert_eq!(
        found["copied"],
        scratch.hookbench(&format!("{command} --format mail")).ok()
    );
    let expected = json!({"width": width, "saved": true, "first": "advice", "injected": 0, "requests": 0, "clipped": []});
    for (name, value) in expected.as_object().unwrap() {
        assert_eq!(found[name], *value, "{name} of {command} at {width} px");
    }
    found
}

#[tag(root)]
#[test]
fn the_page_works_in_a_browser_at_any_width() {
    let scratch = Scratch::with_sample();
    scratch
        .sh("sed -i 's/\"program\":\"pass\"/\"program\":\"<img src=x>\"/' result.json")
        .ok();
    inspect(&scratch, "report result.json", 400);
    inspect(&scratch, "compare result.json result.json", 1200);
    for (name, width) in [("tx", 400), ("skip-validation", 1200)] {
        inspect(
            &scratch,
            &format!("report '{}/results/{name}.json.gz'", repository().display()),
            width,
        );
    }
}

#[tag(root)]
#[test]
fn a_default_run_has_its_distributions_on_the_first_screen() {
    let scratch = Scratch::new();
    scratch.measure("run");
    let found = inspect(&scratch, "report result.json", 1200);
    let title = found["firstPlot"].as_str().unwrap();
    assert!(
        title.starts_with("Distribution of receiver entry"),
        "{found}"
    );
    assert!(
        found["plotStart"].as_f64() < Some(0.75 * f64::from(HEIGHT)),
        "{found}"
    );
}

#[tag(root)]
#[test]
fn a_sweep_of_twelve_has_its_finding_and_table_on_the_first_screen() {
    let scratch = Scratch::new();
    scratch.measure("run --program parse,payload --offloads wire,gro --size 256,512,1514 --hooks xdpgeneric,cls_bpf,cls_bpf-pull");
    inspect(&scratch, "report result.json", 400);
    let found = inspect(&scratch, "report result.json", 1200);
    assert!(found["tableEnd"].as_f64() < Some(HEIGHT.into()), "{found}");
    assert_eq!(found["unfoldedPlots"], 2);
    // The cases, what they have in common, and the set-up.
    assert_eq!(found["contents"], 12 + 2);
}
