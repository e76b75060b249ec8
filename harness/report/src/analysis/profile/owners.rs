//! Whom a sample is put down to: a function, and a part of the program.

use hookbench_record::model::SourceLine;
use hookbench_record::{Code, Profile, Site, StackFrame};

/// The function to which all the compiled code of the measured program belongs.
const PROGRAM: &str = "[program]";

/// Some of a program, with the helpers that it calls.
pub type Part = Code;

#[derive(Debug, Clone)]
pub struct Owner<'a> {
    /// Outermost frame first.
    pub stack: Vec<&'a StackFrame>,
    /// The one that was running. What our own counter calls is the counter's, not the kernel's.
    pub function: &'a str,
    /// `None` outside the program.
    pub part: Option<&'a Part>,
    /// The helper or kfunc that the program was in.
    pub helper: Option<&'a str>,
}

impl<'a> Owner<'a> {
    pub fn of(stack: Vec<&'a StackFrame>) -> Self {
        let sites = stack.iter().enumerate().rev();
        let mut sites = sites.filter_map(|(depth, frame)| match frame {
            StackFrame::Program(site) => Some((depth, site)),
            StackFrame::Function(_) => None,
        });
        let innermost = sites.clone().next();
        // What stands in for a helper at the other hook belongs to the line that calls it.
        let on_a_line = sites.find(|(_, site)| site.code != Code::Rewrite);
        let helper = innermost.and_then(|(depth, site)| {
            let callee = stack.get(depth + 1).map(|callee| function_of(callee));
            site.helper
                .as_deref()
                .or(callee.filter(|name| is_kfunc(name)))
        });
        let is_counting = stack.iter().any(|frame| match frame {
            StackFrame::Function(name) => name == Profile::COUNTER,
            StackFrame::Program(site) => site.code == Code::Counter,
        });
        let function = match stack.last() {
            _ if is_counting => Profile::COUNTER,
            last => last.map_or(PROGRAM, |frame| function_of(frame)),
        };
        Self {
            function,
            part: on_a_line.or(innermost).map(|(_, site)| &site.code),
            helper: helper.filter(|_| !is_counting),
            stack,
        }
    }

    pub fn line(&self) -> Option<&'a SourceLine> {
        match self.part? {
            Code::Line(line) => Some(line),
            _ => None,
        }
    }

    pub fn is_under(&self, function: &str) -> bool {
        self.stack.iter().any(|frame| match frame {
            StackFrame::Function(name) => name == function,
            StackFrame::Program(site) => site.function == function,
        })
    }

    /// The stack as a flame graph takes it. The program's frames have its own names.
    pub fn folded(&self) -> String {
        let mut names: Vec<String> = Vec::new();
        let is_own = |frame: &&StackFrame| matches!(frame, StackFrame::Program(site) if site.code != Code::Rewrite);
        let own_code = self.stack.iter().position(is_own).unwrap_or(0);
        for (depth, frame) in self.stack.iter().enumerate() {
            match frame {
                // The rewrite's wrapper calls the program, whose cost is not the rewrite's.
                StackFrame::Program(_) if depth < own_code => {}
                // A helper's function mostly has the helper's name.
                StackFrame::Function(name) if names.last() == Some(name) => {}
                StackFrame::Function(name) => names.push(name.clone()),
                StackFrame::Program(site) => names.extend(names_of(site)),
            }
        }
        let names: Vec<String> = names.iter().map(|name| name.replace(';', ",")).collect();
        names.join(";")
    }
}

fn names_of(site: &Site) -> impl Iterator<Item = String> {
    let names = [site.function.clone(), site.code.place()].into_iter();
    names.chain(site.helper.clone())
}

fn function_of(frame: &StackFrame) -> &str {
    match frame {
        StackFrame::Function(name) => name,
        StackFrame::Program(_) => PROGRAM,
    }
}

/// Any other function that lies over a program's code is an interrupt's, or a thunk.
fn is_kfunc(name: &str) -> bool {
    name.starts_with("bpf_")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_programs_own_code_is_not_shown_under_the_rewrite() {
        let site = |function: &str, code| {
            StackFrame::Program(Site {
                function: function.into(),
                code,
                helper: None,
            })
        };
        let stack = [site("wrapper", Code::Rewrite), site("filter", Code::NoLine)];
        assert_eq!(
            Owner::of(stack.iter().collect()).folded(),
            "filter;[no line]"
        );
        assert_eq!(Owner::of(vec![&stack[0]]).folded(), "wrapper;[rewrite]");
    }

    #[test]
    fn what_the_counter_calls_is_neither_the_kernels_cost_nor_the_programs() {
        let function = |name: &str| StackFrame::Function(name.into());
        let in_the_prologue = StackFrame::Program(Site {
            function: "pass".into(),
            code: Code::Counter,
            helper: Some("bpf_probe_read_kernel".into()),
        });
        for counter in [function(Profile::COUNTER), in_the_prologue] {
            let stack = [function("rx"), counter, function("bpf_probe_read_kernel")];
            let owner = Owner::of(stack.iter().collect());
            assert_eq!((owner.function, owner.helper), (Profile::COUNTER, None));
        }
    }
}
