//! The commands that load, attach, remove and check an export.

use super::{Deployment, Stages};
use crate::model::Hook;
use crate::program::elf::TailCall;
use crate::program::export::{DeclaredMap, Pinning};
use crate::shell::{Command, operand};

/// Where libbpf pins a map by its name.
const PINS: &str = "/sys/fs/bpf";
/// Where `ip link set ... xdp` does.
const PINS_OF_IPROUTE2: &str = "/sys/fs/bpf/xdp/globals";
/// The rest of a folder's name fits in NAME_MAX.
const LONGEST_NAME: usize = 200;

impl Deployment<'_> {
    /// Not the function's bare name, under which the original may be pinned. bpffs takes no dots.
    fn folder(&self) -> String {
        let letters = self.selection.function.chars().take(LONGEST_NAME);
        let name: String = letters
            .map(|c| if c.is_ascii_alphanumeric() { c } else { '_' })
            .collect();
        format!("{PINS}/{name}_tc")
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
        let mut pinned = self.pinned_maps();
        if pinned.any(|map| map.name == name) {
            format!("{PINS}/{name}")
        } else {
            format!("{}/{name}", self.folder_of_maps())
        }
    }

    fn pinned_maps(&self) -> impl Iterator<Item = &DeclaredMap> {
        let maps = self.export.maps.iter();
        maps.filter(|map| map.pinning == Pinning::ByName)
    }

    /// A pin that the original may hold and the export can't use, and where it is kept meanwhile.
    fn pins_to_set_aside(&self) -> impl Iterator<Item = [String; 2]> {
        let maps = self.pinned_maps();
        maps.filter(|map| map.is_used && map.serves_one_hook())
            .map(|map| ["", "_xdp"].map(|ending| format!("{PINS}/{}{ending}", map.name)))
    }

    /// Tells our filter from others at the same preference.
    fn handle(&self) -> String {
        let mut sum = flate2::Crc::new();
        sum.update(self.selection.function.as_bytes());
        format!("{:#x}", 0x10000 | sum.sum() & 0xffff)
    }

    pub(super) fn attach(&self, stages: &Stages) -> Vec<Command> {
        let mut commands = self.prepare_pins();
        commands.extend(self.load());
        commands.extend(self.fill_program_arrays(stages));
        commands.extend(self.stop_merging());
        let entry = self.pin_of_entry();
        if self.hook == Hook::Tcx {
            // An older bpftool doesn't know `prepend`, and so fails only where it would be behind.
            commands.push(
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
            commands.push(
                Command::new(
                    "tc filter add dev \"$DEV\" ingress pref 1 handle {}",
                    &[&self.handle()],
                )
                .and("bpf direct-action object-pinned {}", &[&entry]),
            );
        }
        commands
    }

    fn prepare_pins(&self) -> Vec<Command> {
        let mut commands = Vec::new();
        for map in self
            .pinned_maps()
            .filter(|map| map.is_used && !map.serves_one_hook())
        {
            let [ours, theirs] =
                [PINS, PINS_OF_IPROUTE2].map(|root| format!("{root}/{}", map.name));
            commands.push(Command::new(
                "test -e {} || test ! -e {} || ln {} {}",
                &[&ours, &theirs, &theirs, &ours],
            ));
        }
        for [pin, aside] in self.pins_to_set_aside() {
            commands.push(Command::new(
                "test ! -e {} || mv -n {} {}",
                &[&pin, &pin, &aside],
            ));
        }
        commands
    }

    /// A program array empties when its last pin or descriptor goes, so each must be pinned.
    fn load(&self) -> Vec<Command> {
        let (file, maps) = (operand(self.output), self.folder_of_maps());
        let mut load = Command::new("bpftool prog loadall {} {}", &[&file, &self.folder()]);
        if self.pinned_maps().next().is_none() {
            let has_maps = !self.export.maps.is_empty() || self.export.has_globals;
            return vec![if has_maps {
                load.and("pinmaps {}", &[&maps])
            } else {
                load
            }];
        }
        // `pinmaps` fails beside a map that pins itself, so the arrays are made beforehand.
        let mut commands = Vec::new();
        for map in self.used_maps() {
            if !map.is_program_array() || map.pinning == Pinning::ByName {
                continue;
            }
            if commands.is_empty() {
                commands.push(Command::new("mkdir -p {}", &[&maps]));
            }
            let (pin, entries) = (self.pin_of_map(&map.name), map.max_entries.to_string());
            commands.push(Command::new(
                "bpftool map create {} type prog_array key 4 value 4 entries {} name {}",
                &[&pin, &entries, &map.name],
            ));
            load = load.and("map name {} pinned {}", &[&map.name, &pin]);
        }
        commands.push(load);
        commands
    }

    fn fill_program_arrays(&self, stages: &Stages) -> Vec<Command> {
        let update =
            |map: &str| Command::new("bpftool map update pinned {}", &[&self.pin_of_map(map)]);
        let known = stages.known().map(|call| {
            let [a, b, c, d] = call.index.to_le_bytes().map(|byte| byte.to_string());
            let stage = self.pin_of_program(&call.function);
            update(&call.map).and("key {} {} {} {} value pinned {}", &[&a, &b, &c, &d, &stage])
        });
        let open = stages.open.iter().map(|map| {
            update(&map.name).and(
                "key \"${INDEX:?}\" 0 0 0 value pinned {}/\"${STAGE:?}\"",
                &[&self.folder()],
            )
        });
        known.chain(open).collect()
    }

    pub(super) fn stop_merging(&self) -> Option<Command> {
        let command = Command::new("ethtool -K \"$DEV\" gro off lro off rx-gro-hw off", &[]);
        self.export.survey.broken_by_merging().map(|_| command)
    }

    pub(super) fn resume_merging(&self) -> Option<Command> {
        self.stop_merging()
            .map(|_| Command::new("ethtool -K \"$DEV\" gro on", &[]))
    }

    pub(super) fn undo(&self) -> Vec<Command> {
        let mut commands = vec![self.detach().and("&& rm -r {}", &[&self.folder()])];
        for [pin, aside] in self.pins_to_set_aside() {
            commands.push(Command::new(
                "test ! -e {} || mv {} {}",
                &[&aside, &aside, &pin],
            ));
        }
        commands
    }

    fn detach(&self) -> Command {
        if self.hook != Hook::Tcx {
            return Command::new(
                "tc filter del dev \"$DEV\" ingress pref 1 handle {} bpf",
                &[&self.handle()],
            );
        }
        // bpftool detaches the last program, whoever's that is.
        Command::new(
            "if bpftool net show dev \"$DEV\" | grep tcx/ingress | tail -n 1",
            &[],
        )
        .and(
            "| grep -qw prog_id.$(bpftool prog show pinned {} | sed -n '1s/:.*//p');",
            &[&self.pin_of_entry()],
        )
        .and("then bpftool net detach tcx_ingress dev \"$DEV\";", &[])
        .and(
            "else echo It is not the last TCX program. >&2; false; fi",
            &[],
        )
    }

    pub(super) fn check(&self, stages: &Stages) -> Command {
        let mut exported = operand(self.output).into_os_string();
        exported.push(format!(":{}", self.selection.function));
        let mut command = Command::new(
            "sudo hookbench check {} --tc-program {}",
            &[&operand(self.spec), &exported],
        );
        if let Some(TailCall {
            map,
            index,
            function,
        }) = &stages.inferred
        {
            command = command.and("--tail-call {}", &[&format!("{map}[{index}]={function}")]);
        }
        for map in &stages.open {
            command = command.and("--tail-call {}\"[${INDEX:?}]=${STAGE:?}\"", &[&map.name]);
        }
        command
    }
}
