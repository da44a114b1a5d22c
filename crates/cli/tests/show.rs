//! `oxccl show`. Every picture is read back as XML.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use quick_xml::events::Event;
use tempfile::TempDir;

const RING: &str = include_str!("../../../examples/plans/allreduce_ring_4.xml");
const TREE: &str = include_str!("../../../examples/plans/reduce_tree_4.xml");

fn oxccl(folder: &Path, args: &[&str]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_oxccl")).args(args).current_dir(folder).output().unwrap()
}

/// The elements of a picture.
struct Picture(Vec<Element>);

struct Element {
    tag: String,
    class: String,
    /// With that of its children, and still escaped.
    text: String,
}

impl Picture {
    fn of(name: &str, plan: &str) -> Self {
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join(name), plan).unwrap();
        let output = oxccl(folder.path(), &["show", name, "-o", "plan.svg"]);
        assert!(output.status.success(), "{output:?}");
        let svg = fs::read_to_string(folder.path().join("plan.svg")).unwrap();
        assert!(svg.len() < 2 << 20, "{} bytes", svg.len());
        let (mut reader, mut elements) = (quick_xml::Reader::from_str(&svg), Vec::new());
        loop {
            let (start, has_content) = match reader.read_event().unwrap() {
                Event::Start(start) => (start, true),
                Event::Empty(start) => (start, false),
                Event::Eof => return Self(elements),
                _ => continue,
            };
            let source = &svg[..reader.buffer_position() as usize];
            let opening = &source[source.rfind('<').unwrap() + 1..];
            let tag = opening.split([' ', '>', '/']).next().unwrap().to_owned();
            let class = opening.split("class=\"").nth(1).and_then(|rest| rest.split('"').next());
            let content =
                svg[source.len()..].split(&format!("</{tag}>")).next().filter(|_| has_content);
            assert!(start.attributes().all(|attribute| attribute.is_ok()));
            elements.push(Element {
                tag,
                class: class.unwrap_or("").into(),
                text: content.unwrap_or("").into(),
            });
        }
    }

    /// The hints of the shapes of a class, which leaves out the samples in the legend.
    fn hints(&self, class: &str) -> Vec<&str> {
        let of_class = self.0.iter().filter(|element| element.class == class);
        of_class
            .filter_map(|element| element.text.strip_prefix("<title>")?.strip_suffix("</title>"))
            .collect()
    }

    fn says(&self, text: &str) -> bool {
        self.0.iter().any(|element| element.tag == "text" && element.text.contains(text))
    }
}

/// Every rank sends its chunk to the next, `messages` times before it receives any.
fn eager_ring(ranks: usize, messages: usize) -> String {
    let step = |kind| {
        format!(r#"<step type="{kind}" srcbuf="i" srcoff="0" dstbuf="o" dstoff="0"/>"#)
            .repeat(messages)
    };
    let gpu = |rank| {
        let (next, last) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks);
        format!(
            r#"<gpu id="{rank}"><tb send="{next}" recv="{last}">{}{}</tb></gpu>"#,
            step("s"),
            step("r")
        )
    };
    format!(
        r#"<algo coll="custom" ngpus="{ranks}" nchunksperloop="1">{}</algo>"#,
        (0..ranks).map(gpu).collect::<String>()
    )
}

#[test]
fn a_sound_plan_shows_its_messages_critical_path_and_loads() {
    let picture = Picture::of("ring.xml", RING);
    assert!(picture.says("ok (allreduce, 4 ranks"));
    assert_eq!(picture.hints("message").len(), 24);
    assert!(picture.says("On the critical path, steps: 7; hops between ranks: 6."));
    assert!(picture.says("Links in use: 4. The busiest, from rank 0 to rank 1, carries 6."));
    assert!(picture.hints("fault").is_empty());
}

#[test]
fn a_race_is_marked_at_its_step() {
    let picture = Picture::of("race.xml", &TREE.replacen(r#"depid="0""#, r#"depid="-1""#, 1));
    assert!(
        matches!(picture.hints("fault")[..], [hint] if hint.contains("rank 0, thread block 1, step 0"))
    );
    assert!(picture.says("← race"));
}

#[test]
fn a_deadlock_shows_who_waits_for_whom() {
    let picture = Picture::of("stuck.xml", &eager_ring(3, 3));
    assert_eq!((picture.hints("stuck").len(), picture.hints("never").len()), (3, 9));
    assert_eq!(
        picture.hints("blocked")[0],
        "rank 0, thread block 0, step 3 must make room for rank 2, thread block 0, step 2"
    );
    assert!(picture.says("← deadlock"));
}

#[test]
fn plans_that_no_executor_could_run_are_drawn() {
    let edits = [
        (r#"send="1""#, r#"send="77""#),
        (r#"cnt="1""#, r#"cnt="4000000000""#),
        (r#"cnt="1""#, r#"cnt="0""#),
    ];
    for (from, to) in edits {
        assert!(Picture::of("bad.xml", &RING.replacen(from, to, 1)).says("invalid"), "{to}");
    }
    assert!(Picture::of("idle.xml", r#"<algo coll="allreduce" ngpus="2" nchunksperloop="1"><gpu id="0"/><gpu id="1"/></algo>"#).says("wrong"));
}

#[test]
fn a_large_plan_gets_a_small_overview() {
    let sound = Picture::of("wide.xml", &eager_ring(4096, 2));
    assert!(sound.says("Overview") && sound.says("busiest of 32 by 32 links"));
    let stuck = Picture::of("long.xml", &eager_ring(4, 2000));
    assert!(stuck.says("Overview") && stuck.hints("fault").len() == 1);
}

#[test]
fn names_stay_text() {
    let picture = Picture::of("<script>&]]>\u{1b}\u{ffff}.xml", RING);
    assert!(picture.0.iter().all(|element| element.tag != "script"));
    assert!(picture.says("&lt;script&gt;&amp;]]&gt;\\u{1b}"));
}

#[test]
fn nothing_is_written_for_an_unreadable_plan_or_over_the_plan() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("cut.xml"), &RING[..400]).unwrap();
    for (plan, picture) in [("cut.xml", "a.svg"), ("absent.xml", "a.svg"), ("cut.xml", "./cut.xml")]
    {
        assert_eq!(oxccl(folder.path(), &["show", plan, "-o", picture]).status.code(), Some(1));
    }
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    assert_eq!(fs::read_to_string(folder.path().join("cut.xml")).unwrap(), RING[..400]);
}
