use crate::support::{Scratch, fixture};

/// A source tree, its tarball, and two commits on top of it in several forms.
fn with_series() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("linux/Makefile", "all:\n");
    scratch.write("linux/net/a.c", "one\n\ttwo\nthree\n");
    let script = "tar czf linux.tar.gz linux && cp -r linux work && cd work && git init -q . \
        && git config user.name test && git config user.email test@example.org && git add . && git commit -qm base \
        && sed -i s/two/2/ net/a.c && echo new > net/b.c && git add . && git commit -qm first \
        && sed -i s/2/II/ net/a.c && git mv net/b.c net/c.c && git commit -qam second \
        && git format-patch -q -2 --cover-letter -o ../folder && git format-patch -2 --stdout | gzip > ../mbox.gz \
        && git diff HEAD~2 | expand > ../spaces.diff && cd .. && ls folder/000[12]* > series";
    scratch.sh(script).ok();
    scratch
}

#[test]
fn patches_apply_in_every_form_and_the_source_stays_as_it_was() {
    let scratch = with_series();
    let state = || scratch.sh("find linux -type f | sort | xargs sha1sum").ok();
    let before = state();
    for (source, patch, count) in [
        ("linux", "mbox.gz", 2),
        ("linux", "folder", 2),
        ("linux", "series", 2),
        ("linux.tar.gz", "spaces.diff", 1),
    ] {
        let outcome = scratch.hookbench(&format!(
            "kernel --source {source} --patch {patch} --dry-run --cache cache"
        ));
        outcome.expect(
            0,
            &[&format!("patches applied: {count};"), "nothing was built"],
        );
    }
    assert_eq!(state(), before);
}

#[test]
fn a_patch_applies_however_it_was_saved() {
    let scratch = with_series();
    let apply = "hookbench kernel --source linux --patch /dev/stdin --dry-run --cache cache";
    for filter in [
        "cat",
        "sed 's/$/\\r/'",
        "tr '\\n' '\\r'",
        "sed '1s/^/\\xef\\xbb\\xbf/'",
        "iconv -t UTF-16",
    ] {
        scratch
            .sh(&format!("gzip -dc mbox.gz | {filter} | {apply}"))
            .expect(0, &["patches applied: 2; files changed: 3;"]);
    }
}

#[test]
fn a_file_that_cant_be_read_is_not_dropped_from_its_folder() {
    let scratch = with_series();
    scratch
        .sh("iconv -t UTF-16LE spaces.diff > folder/more.diff")
        .ok();
    scratch
        .hookbench("kernel --source linux --patch folder --dry-run --cache cache")
        .expect(
            1,
            &["folder/more.diff: it holds no patch", "byte order mark"],
        );
}

#[test]
fn of_two_revisions_only_the_newer_is_applied() {
    let scratch = with_series();
    let dry_run = |source: &str, patch: &str| {
        scratch.hookbench(&format!(
            "kernel --source {source} --patch '{patch}' --dry-run --cache cache"
        ))
    };
    scratch.write("other/Makefile", "all:\n");
    scratch.write("other/net/b.c", "/* top */\nint b = 0;\n/* end */\n");
    let left_out =
        "left out [PATCH net-next] net: tune, which [PATCH net-next v2] net: tune replaces";
    dry_run(
        "other",
        &fixture("two-revisions.mbox").display().to_string(),
    )
    .expect(0, &[left_out, "patches applied: 1;"]);
    scratch
        .sh("cd work && git format-patch -q -v2 -2 -o ../folder")
        .ok();
    dry_run("linux", "folder").expect(0, &["applied [PATCH v2 2/2] second", "patches applied: 2;"]);
}

#[test]
fn a_hunk_that_fails_is_named_and_nothing_is_built() {
    let scratch = with_series();
    let outcome = scratch
        .hookbench("kernel --source linux --patch folder/0002* --output image --cache cache");
    outcome.expect(
        1,
        &[
            "[PATCH 2/2] second doesn't apply to net/a.c",
            "Hunk #1 FAILED",
        ],
    );
    scratch
        .hookbench("kernel --source linux --patch folder/0000* --dry-run")
        .expect(1, &["holds no patch"]);
    assert_eq!(
        scratch.sh("find . -name image -o -name guest.config").ok(),
        ""
    );
}

fn commits(count: usize, message: &str) -> Scratch {
    let scratch = Scratch::new();
    scratch.write("linux/Makefile", "all:\n");
    scratch.write("linux/net/a.c", "a\nb\nc\nvalue = 0\ne\nf\ng\n");
    scratch.sh("cp -r linux work && cd work && git init -q . && git config user.name test && git config user.email test@example.org && git add . && git commit -qm base").ok();
    for number in 1..=count {
        scratch.sh(&format!("cd work && sed -i 's/= .*/= {number}/' net/a.c && git commit -qam 'step {number}' -m '{message}'")).ok();
    }
    scratch
        .sh(&format!(
            "cd work && git format-patch -q -{count} -o ../parts"
        ))
        .ok();
    scratch
}

#[test]
fn a_series_is_put_in_order_and_a_missing_part_is_named() {
    let scratch = commits(3, "From the start, it was unset.");
    let apply = |parts: &str| {
        scratch.sh(&format!("cat {parts} > mbox && hookbench kernel --source linux --patch mbox --dry-run --cache cache"))
    };
    apply("parts/0002* parts/0001* parts/0003*").expect(0, &["patches applied: 3;"]);
    apply("parts/0001* parts/0003*").expect(1, &["the series of 3 lacks part 2"]);
    scratch
        .sh("rm parts/0002*; hookbench kernel --source linux --patch parts --dry-run")
        .expect(1, &["lacks part 2"]);
}

#[test]
fn fuzz_is_asked_for_and_each_use_is_reported() {
    let scratch = commits(1, "Why.");
    scratch.sh("sed -i s/^a$/moved/ linux/net/a.c").ok();
    let apply = "kernel --source linux --patch parts --dry-run --cache cache";
    scratch
        .hookbench(apply)
        .expect(1, &["Hunk #1 FAILED", "try --fuzz 2"]);
    scratch
        .hookbench(&format!("{apply} --fuzz 2"))
        .expect(0, &["step 1, net/a.c: Hunk #1 succeeded at 1 with fuzz 1"]);
}

#[test]
fn the_image_ends_with_the_subjects_of_its_patches() {
    let scratch = commits(2, "Why.");
    let makefile = "allnoconfig:
\tmkdir -p $(O)/arch/x86/boot
\techo CONFIG_BPF_EVENTS=y | cat $(KCONFIG_ALLCONFIG) - > $(O)/.config
bzImage:
\tprintf kernel: > $(O)/arch/x86/boot/bzImage
";
    scratch.write("linux/Makefile", makefile);
    scratch.write(
        "new.diff",
        "--- /dev/null\n+++ b/new.c\n@@ -0,0 +1 @@\n+new\n",
    );
    scratch
        .sh("mkdir bin && for tool in gcc flex bison bc pahole; do ln -s /bin/false bin/$tool; done")
        .ok();
    let image_with = |patches: &str| {
        let kernel = "hookbench kernel --source linux --cache cache --output image";
        scratch
            .sh(&format!("PATH=$PATH:$PWD/bin {kernel} {patches}"))
            .expect(0, &["saved the kernel"]);
        let image = std::fs::read(scratch.path("image")).unwrap();
        std::fs::remove_file(scratch.path("image")).unwrap();
        image
    };
    let patched = image_with("--patch parts --patch new.diff");
    assert!(patched.starts_with(b"kernel:step 1; step 2; new.diff"));
    assert_eq!(image_with(""), b"kernel:");
}
