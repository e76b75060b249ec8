//! What a failed audit does to the advice.

use super::made_up::{assert_says, mail, usual};

#[test]
fn there_is_no_advice_if_an_audit_failed() {
    let mut record = usual(|_| {});
    assert_says(&mail(&record), &["Use cls_bpf"]);
    record.cases[0].arms[0].observed.not_audited = Some("no room".into());
    assert_says(&mail(&record), &["No advice: the audit failed", "no room"]);
}
