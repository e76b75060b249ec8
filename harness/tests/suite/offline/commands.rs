//! A printed command gives bash the words that it was made of.

use std::process::Command;

use crate::printed::commands;
use crate::support::{BINARY, Scratch};

/// Quotes, braces, spaces, letters that aren't ASCII, and whatever else a shell acts on.
const LETTERS: &str = "aaaab19_-=,.:@%+ '\"\\{}[]()<>$`!#~*?;&|^\n\té漢😀\u{1b}";

fn name(rng: &mut fastrand::Rng, longest: usize) -> String {
    let letters: Vec<char> = LETTERS.chars().collect();
    // Some have no special letter at all, and so are one long plain word.
    let kinds = [4, letters.len()][rng.usize(..2)];
    (0..rng.usize(1..longest))
        .map(|_| letters[rng.usize(..kinds)])
        .collect()
}

/// What the command's program would be given. History expansion is on, as it is at a prompt.
fn words_from_bash(scratch: &Scratch, command: &str) -> Vec<String> {
    let stand_ins =
        "show() { printf '%s\\0' \"$@\"; }; hookbench() { show \"$@\"; }; sudo() { \"$@\"; }";
    scratch.write(
        "pasted",
        format!("{stand_ins}\nset -o history -H\n{command}\n"),
    );
    let words = scratch.sh("bash pasted").ok();
    words.split_terminator('\0').map(String::from).collect()
}

fn hookbench(scratch: &Scratch, arguments: &[&str]) -> String {
    let mut command = Command::new(BINARY);
    let output = command
        .args(arguments)
        .current_dir(scratch.path(""))
        .output()
        .unwrap();
    assert!(output.status.success(), "{arguments:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn the_command_of_a_report_does_in_every_format() {
    let scratch = Scratch::with_sample();
    let sample = std::fs::read(scratch.path("result.json")).unwrap();
    let mut record: serde_json::Value = serde_json::from_slice(&sample).unwrap();
    let mut rng = fastrand::Rng::with_seed(20);
    for _ in 0..40 {
        let mut words = vec!["--set".to_string(), "g={a=1,b=2}".into()];
        words.extend((0..rng.usize(1..6)).map(|_| name(&mut rng, 200)));
        // As an earlier release quoted it.
        record["command"] = format!("hookbench {}", shell_words::join(&words)).into();
        scratch.write("result.json", record.to_string());
        let report = |format| hookbench(&scratch, &["report", "result.json", "--format", format]);
        let [text, mail, markdown, html] = ["text", "mail", "markdown", "html"].map(report);
        assert!(text.is_ascii() && mail.is_ascii());
        let in_mail = mail.rsplit_once("\n  $ ").unwrap().1;
        let in_markdown = markdown
            .lines()
            .rfind(|line| line.starts_with("hookbench "));
        let in_html = html.rsplit_once("<pre class=\"command\">").unwrap().1;
        let in_html = html_escape::decode_html_entities(in_html.split_once("</pre>").unwrap().0);
        for command in [
            commands(&text).pop().unwrap(),
            in_mail,
            in_markdown.unwrap(),
            &in_html,
        ] {
            assert_eq!(words_from_bash(&scratch, command), words, "{command}");
        }
    }
}

#[test]
fn the_commands_of_an_export_do() {
    let scratch = Scratch::new();
    scratch.compile("wait", "-g");
    let mut rng = fastrand::Rng::with_seed(21);
    for _ in 0..40 {
        let [input, output] =
            ["in", "out"].map(|start| format!("{start}{}.o", name(&mut rng, 120)));
        std::fs::copy(scratch.path("wait.o"), scratch.path(&input)).unwrap();
        let printed = hookbench(&scratch, &["export", &input, "--output", &output]);
        let commands = commands(&printed);
        for (command, name) in commands.iter().zip(["attach", "detach"]) {
            assert_eq!(
                words_from_bash(&scratch, command),
                [name, &output, "--dev", ""]
            );
        }
        assert_eq!(
            words_from_bash(&scratch, commands.last().unwrap()),
            ["check", &input, "--tc-program", &output]
        );
    }
}
