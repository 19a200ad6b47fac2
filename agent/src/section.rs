//! muster's own lines in a file that others write too.

const BEGIN: &str = "# BEGIN muster: these lines are rewritten from the spec\n";
const END: &str = "# END muster\n";

/// `current` with the section at its top, where a first setting wins. Empty `lines` take it out.
pub fn with_section(current: &str, lines: &str) -> String {
    let earlier =
        current.split_once(BEGIN).and_then(|(above, rest)| Some((above, rest.split_once(END)?.1)));
    let (above, below) = earlier.unwrap_or((current, ""));
    if lines.is_empty() {
        format!("{above}{below}")
    } else {
        format!("{BEGIN}{lines}{END}{above}{below}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_peoples_lines_survive_every_change_of_the_section() {
        let first = with_section("theirs\n", "a\n");
        assert_eq!(with_section(&first, "a\n"), first);
        let second = with_section(&format!("above\n{first}below"), "b\n");
        assert_eq!(second, format!("{BEGIN}b\n{END}above\ntheirs\nbelow"));
        assert_eq!(with_section(&second, ""), "above\ntheirs\nbelow");
    }
}
