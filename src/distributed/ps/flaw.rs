//! Safety rules that the simulation can switch off, to show that it notices.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flaw {
    NoLedgerCheck,
    NoEraCheck,
    EagerCommit,
    NoPartialCheck,
}

#[cfg(test)]
thread_local! {
    pub static PLANTED: std::cell::Cell<Option<Flaw>> = const { std::cell::Cell::new(None) };
}

#[cfg(test)]
pub fn is(flaw: Flaw) -> bool {
    PLANTED.get() == Some(flaw)
}

#[cfg(not(test))]
pub fn is(_: Flaw) -> bool {
    false
}
