//! The exit status.

pub enum Status {
    Done = 0,
    Failed = 1,
    WrongUsage = 2,
    FoundADifference = 3,
    CouldNotTell = 4,
}
