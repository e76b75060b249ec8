//! A program that has no room for an instrument that times nothing.

use super::fake::{Script, measure};
use super::{arm_of, with_rounds};
use crate::plan::{RunOptions, plan_run};
use hookbench_record::model::{Family, Hook, PassKind};
use hookbench_rewrite::Selection;

#[test]
fn the_record_says_why_packets_or_calls_were_not_counted() {
    let options = RunOptions {
        programs: vec![Selection::open("redirect", Family::Xdp).unwrap()],
        ..RunOptions::defaults()
    };
    let plan = with_rounds(plan_run(&options).unwrap());
    for (pass, is_missed) in [
        (PassKind::Audit, true),
        (PassKind::Calls, true),
        (PassKind::Coverage, false),
    ] {
        let script = Script {
            refused_pass: Some(pass),
            ..Script::default()
        };
        let outcome = measure(&plan, script);
        outcome.result.unwrap();
        let reason = &arm_of(&outcome.record, &Hook::ClsBpf.into())
            .observed
            .not_audited;
        let is_given = reason
            .as_ref()
            .is_some_and(|why| why.contains("the verifier rejects it"));
        assert_eq!(is_given, is_missed, "{reason:?}");
    }
}
