//! The commands that load, attach, remove and check an export.
//!
//! A shell goes on with the next pasted command when one fails. So whatever must not happen after a
//! failure is joined to it by `&&`, and no command leaves a program attached that can't do its work.

use super::{Deployment, Stages};
use crate::model::Hook;
use crate::program::elf::TailCall;
use crate::program::export::{DeclaredMap, Pinning};
use crate::shell::{Command, operand};

/// Where libbpf pins a map by its name.
const PINS: &str = "/sys/fs/bpf";
/// Where `ip link set ... xdp` does.
const PINS_OF_IPROUTE2: &str = "/sys/fs/bpf/xdp/globals";
/// As much of a program's name as the kernel keeps.
const NAME_LENGTH: usize = 15;

/// The places of a map that pins itself.
struct Pins {
    by_name: String,
    by_iproute2: String,
    /// A link in the export's folder, which keeps the map when another export takes the name.
    own: String,
    /// What had the name before.
    set_aside: String,
}

impl Deployment<'_> {
    /// It is in the folder's name and the filter's handle, so that no command reaches another export.
    fn checksum(&self) -> u32 {
        let mut sum = flate2::Crc::new();
        sum.update(&self.export.bytes);
        // To tc, handle 0 is no handle.
        sum.sum().max(1)
    }

    fn handle(&self) -> String {
        format!("{:#010x}", self.checksum())
    }

    /// bpffs takes no dots.
    pub(super) fn folder(&self) -> String {
        let letters = self.selection.function.chars().take(NAME_LENGTH);
        let name: String = letters
            .map(|c| if c.is_ascii_alphanumeric() { c } else { '_' })
            .collect();
        format!("{PINS}/{name}_{:08x}", self.checksum())
    }

    fn pin_of_program(&self, function: &str) -> String {
        format!("{}/{function}", self.folder())
    }

    fn pin_of_entry(&self) -> String {
        self.pin_of_program(&self.selection.function)
    }

    fn folder_of_maps(&self) -> String {
        format!("{}/maps", self.folder())
    }

    fn pin_of_map(&self, name: &str) -> String {
        format!("{}/{name}", self.folder_of_maps())
    }

    /// Of the maps that it shares with the original, or else of those that it can't.
    fn pins(&self, are_shared: bool) -> impl Iterator<Item = Pins> {
        let is_wanted = move |map: &&DeclaredMap| {
            map.pinning == Pinning::ByName && map.serves_one_hook() != are_shared
        };
        self.used_maps().filter(is_wanted).map(|map| Pins {
            by_name: format!("{PINS}/{}", map.name),
            by_iproute2: format!("{PINS_OF_IPROUTE2}/{}", map.name),
            own: self.pin_of_map(&map.name),
            set_aside: self.pin_of_map(&format!("{}-before", map.name)),
        })
    }

    /// In this order: the load, the slots that the user fills, and the attachment.
    pub(super) fn attach(&self, stages: &Stages) -> Vec<Command> {
        let mut commands = vec![self.load()];
        let mut last = Vec::new();
        for map in &stages.open {
            let slot = |verb: &str| {
                let template = "bpftool map {} pinned {} key \"${INDEX:?}\" 0 0 0";
                Command::new(template, &[&verb, &self.pin_of_map(&map.name)])
            };
            commands.push(slot("update").and("value pinned \"${STAGE:?}\"", &[]));
            last.push(slot("lookup"));
        }
        last.extend(stages.known().map(|call| self.fill(call)));
        last.extend(self.stop_merging());
        let entry = self.pin_of_entry();
        if self.hook == Hook::Tcx {
            // An older bpftool doesn't know `prepend`, and so fails only where it would be behind.
            last.push(
                Command::new(
                    "bpftool net attach tcx_ingress pinned {} dev \"$DEV\"",
                    &[&entry],
                )
                .and(
                    "$(bpftool net show dev \"$DEV\" | grep -q tcx/ingress && echo prepend)",
                    &[],
                ),
            );
        } else {
            // The device may have either qdisc, and neither can replace the other.
            commands.push(
                Command::new(
                    "tc qdisc show dev \"$DEV\" | grep -qwE 'clsact|ingress'",
                    &[],
                )
                .and("|| tc qdisc add dev \"$DEV\" clsact", &[]),
            );
            // Among cls_bpf filters of one preference, the newest runs first.
            last.push(
                self.filter("add")
                    .and("direct-action object-pinned {}", &[&entry]),
            );
        }
        commands.push(Command::all(last));
        commands
    }

    fn filter(&self, verb: &str) -> Command {
        let template = "tc filter {} dev \"$DEV\" ingress pref 1 handle {} bpf";
        Command::new(template, &[&verb, &self.handle()])
    }

    /// A program array empties when its last pin or descriptor goes, so each is pinned in the folder.
    fn load(&self) -> Command {
        let (folder, maps) = (self.folder(), self.folder_of_maps());
        let mut load = Command::new(
            "bpftool prog loadall {} {}",
            &[&operand(self.output), &folder],
        );
        let all = &self.export.maps;
        if all.iter().all(|map| map.pinning != Pinning::ByName) {
            let has_maps = !all.is_empty() || self.export.has_globals;
            return if has_maps {
                load.and("pinmaps {}", &[&maps])
            } else {
                load
            };
        }

        // `pinmaps` fails beside a map that pins itself.
        let mut steps = vec![Command::new("mkdir {} {}", &[&folder, &maps])];
        for pins in self.pins(true) {
            let (ours, theirs) = (&pins.by_name, &pins.by_iproute2);
            steps.push(Command::new(
                "{ test ! -e {} || test {} -ef {} || ln {} {}; }",
                &[theirs, theirs, ours, theirs, ours],
            ));
        }
        for Pins {
            by_name, set_aside, ..
        } in self.pins(false)
        {
            steps.push(Command::new(
                "{ test ! -e {} || mv {} {}; }",
                &[&by_name, &by_name, &set_aside],
            ));
        }
        for map in self.used_maps() {
            if map.is_program_array() && map.pinning != Pinning::ByName {
                let (pin, entries) = (self.pin_of_map(&map.name), map.max_entries.to_string());
                steps.push(Command::new(
                    "bpftool map create {} type prog_array key 4 value 4 entries {} name {}",
                    &[&pin, &entries, &map.name],
                ));
                load = load.and("map name {} pinned {}", &[&map.name, &pin]);
            }
        }
        steps.push(load);
        let link = |pins: Pins| Command::new("ln {} {}", &[&pins.by_name, &pins.own]);
        steps.extend(self.pins(false).map(link));
        Command::all(steps)
    }

    fn fill(&self, call: &TailCall) -> Command {
        let [a, b, c, d] = call.index.to_le_bytes().map(|byte| byte.to_string());
        let (map, stage) = (
            self.pin_of_map(&call.map),
            self.pin_of_program(&call.function),
        );
        Command::new(
            "bpftool map update pinned {} key {} {} {} {} value pinned {}",
            &[&map, &a, &b, &c, &d, &stage],
        )
    }

    pub(super) fn stop_merging(&self) -> Option<Command> {
        let command = Command::new("ethtool -K \"$DEV\" gro off lro off rx-gro-hw off", &[]);
        self.export.survey.broken_by_merging().map(|_| command)
    }

    pub(super) fn resume_merging(&self) -> Option<Command> {
        self.stop_merging()
            .map(|_| Command::new("ethtool -K \"$DEV\" gro on", &[]))
    }

    pub(super) fn undo(&self) -> [Command; 2] {
        [self.detach(), self.unload()]
    }

    /// Ends a pipe from `bpftool net show`, and succeeds if that has listed the entry.
    fn lists_entry(&self, pipe: Command) -> Command {
        let label = if self.hook == Hook::Tcx {
            "prog_id"
        } else {
            "id"
        };
        pipe.and(
            "| grep -qw {}.$(bpftool prog show pinned {} | sed -n '1s/:.*//p');",
            &[&label, &self.pin_of_entry()],
        )
    }

    fn detach(&self) -> Command {
        if self.hook != Hook::Tcx {
            return self.filter("del");
        }
        // bpftool detaches the last program, whoever's that is.
        let last = "if bpftool net show dev \"$DEV\" | grep tcx/ingress | tail -n 1";
        self.lists_entry(Command::new(last, &[]))
            .and("then bpftool net detach tcx_ingress dev \"$DEV\";", &[])
            .and(
                "else echo It is not attached, or not last. >&2; false; fi",
                &[],
            )
    }

    fn unload(&self) -> Command {
        let remove_if_same = |name: &String, other: &String| {
            Command::new("{ test ! {} -ef {} || rm {}; }", &[name, other, name])
        };
        let mut steps = Vec::new();
        for pins in self.pins(true) {
            steps.push(remove_if_same(&pins.by_name, &pins.by_iproute2));
        }
        for Pins {
            by_name,
            own,
            set_aside,
            ..
        } in self.pins(false)
        {
            steps.push(remove_if_same(&by_name, &own));
            steps.push(Command::new(
                "{ test -e {} || test ! -e {} || mv {} {}; }",
                &[&by_name, &set_aside, &set_aside, &by_name],
            ));
        }
        steps.push(Command::new("rm -r {}", &[&self.folder()]));
        if !self.used_maps().any(DeclaredMap::is_program_array) {
            return Command::all(steps);
        }
        // That would empty the array under a program that is still at work.
        let refusal = self
            .lists_entry(Command::new("if bpftool net show", &[]))
            .and("then echo It is still attached. >&2; false; fi", &[]);
        Command::all([refusal].into_iter().chain(steps))
    }

    pub(super) fn check(&self, stages: &Stages) -> Command {
        let mut exported = operand(self.output).into_os_string();
        exported.push(format!(":{}", self.selection.function));
        let mut command = Command::new(
            "sudo hookbench check {} --tc-program {}",
            &[&operand(self.spec), &exported],
        );
        if let Some(call) = &stages.inferred {
            let slot = format!("{}[{}]={}", call.map, call.index, call.function);
            command = command.and("--tail-call {}", &[&slot]);
        }
        for map in stages
            .open
            .iter()
            .filter(|_| !self.export.stages.is_empty())
        {
            command = command.and("--tail-call {}\"[${INDEX:?}]=${STAGE##*/}\"", &[&map.name]);
        }
        command
    }
}
