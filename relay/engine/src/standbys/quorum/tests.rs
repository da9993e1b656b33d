use outbox_model::Synchronous;

use super::*;

const SECOND: Duration = Duration::from_secs(1);

/// A primary that writes a commit every 100 ms, and a quorum that looks at it each time.
struct Scene {
    quorum: Quorum,
    now: Instant,
    primary: Replication,
}

fn standby(name: &str, flushed: Option<u64>) -> Standby {
    let (name, flushed) = (name.into(), flushed.map(Lsn));
    Standby { name, flushed, is_promotable: true, is_catching_up: false }
}

impl Scene {
    fn new(quorum: Quorum) -> Self {
        let primary = Replication { end: Lsn(10_001), role: "app".into(), ..Default::default() };
        Self { quorum, now: Instant::now(), primary }
    }

    fn auto(synchronous: &str) -> Self {
        let mut scene = Self::new(Quorum { rule: Rule::Auto, ..Quorum::default() });
        scene.primary.synchronous = Synchronous::parse(synchronous);
        scene
    }

    /// Lets `span` pass with each standby so many commits behind. Gives whether the last commit is admitted.
    fn run(&mut self, span: Duration, standbys: &[(&str, u64)]) -> bool {
        let mut admitted = false;
        for _ in 0..span.as_millis() / 100 {
            self.now += SECOND / 10;
            self.primary.end.0 += 8;
            let Lsn(end) = self.primary.end;
            self.primary.connected.retain(|it| it.flushed.is_none() || it.is_catching_up);
            let at = |(name, behind): &(&str, u64)| standby(name, Some(end - 8 * behind));
            self.primary.connected.extend(standbys.iter().map(at));
            self.quorum.admits(Lsn(end - 8), self.now);
            self.quorum.observe(self.primary.clone(), self.now);
            admitted = self.quorum.admits(Lsn(end - 8), self.now);
        }
        admitted
    }

    fn says(&self) -> Option<(bool, Reason)> {
        self.quorum.trouble(self.now).map(|it| (it.flowing, it.detail.reason))
    }
}

const HELD: Option<(bool, Reason)> = Some((false, Reason::WaitingForStandby));
const GIVEN_UP: Option<(bool, Reason)> = Some((true, Reason::QuorumTimedOut));

#[test]
fn a_commit_waits_until_enough_standbys_surely_have_all_of_it() {
    for (end, positions, admitted) in [
        (9000, &[9000][..], false),
        (9000, &[9000, 8184], false),
        (9000, &[9000, 8192], false),
        (8192, &[8192, 8192], true),
        (9000, &[8, 8232, 9000], true),
    ] {
        let (mut quorum, now) = (Quorum::new(2, None), Instant::now());
        assert!(!quorum.admits(Lsn(8184), now));
        let connected = positions.iter().map(|lsn| standby("s", Some(*lsn))).collect();
        quorum.observe(Replication { end: Lsn(end), connected, ..Default::default() }, now);
        assert_eq!(quorum.admits(Lsn(8184), now), admitted, "{positions:?}");
    }
}

#[test]
fn after_the_timeout_nothing_waits_until_the_standbys_are_back() {
    for mut scene in [Scene::new(Quorum::new(1, None)), Scene::auto("a"), Scene::auto("")] {
        scene.quorum.timeout = Some(20 * SECOND);
        assert!(scene.run(SECOND, &[("a", 0)]));
        assert!(!scene.run(19 * SECOND, &[]));
        assert!(scene.run(2 * SECOND, &[]));
        assert_eq!(scene.says(), GIVEN_UP);
        assert!(!scene.run(SECOND, &[("a", 1)]));
        assert_eq!(scene.says(), None);
    }
}

#[test]
fn events_wait_for_the_standbys_that_a_commit_waits_for() {
    for (setting, standbys, admitted) in [
        ("a, b", &[("b", 0), ("a", 1)][..], false),
        ("a, b", &[("b", 1), ("A", 0)], true),
        ("a, b", &[("b", 0)], true),
        ("a, b", &[("c", 0)], false),
        ("FIRST 2 (a, b, c)", &[("a", 0), ("b", 1), ("c", 0)], false),
        ("FIRST 2 (a, b, c)", &[("a", 0), ("c", 0)], true),
        ("ANY 2 (a, b, c)", &[("a", 0), ("b", 1), ("c", 0)], true),
        ("ANY 2 (a, b, c)", &[("a", 0), ("b", 1), ("d", 0)], false),
    ] {
        assert_eq!(
            Scene::auto(setting).run(100 * SECOND, standbys),
            admitted,
            "{setting} {standbys:?}"
        );
    }
}

#[test]
fn a_standby_that_is_catching_up_is_not_waited_for() {
    for (setting, others) in [("a, b", &[("b", 0)][..]), ("", &[])] {
        let mut scene = Scene::auto(setting);
        scene.primary.connected.push(Standby { is_catching_up: true, ..standby("a", Some(8)) });
        assert!(scene.run(SECOND, others), "{setting}");
    }
}

#[test]
fn an_asynchronous_standby_is_waited_for_ten_seconds_and_again_once_it_has_caught_up() {
    let mut scene = Scene::auto("");
    assert!(scene.run(SECOND, &[("a", 0), ("b", 50)]));
    assert!(!scene.run(10 * SECOND, &[]));
    assert_eq!(scene.says(), HELD);
    assert!(scene.run(SECOND / 10, &[]));
    assert!(scene.run(30 * SECOND, &[("a", 12)]));
    assert_eq!(scene.says(), GIVEN_UP);
    assert!(!scene.run(SECOND, &[("a", 8)]));
}

#[test]
fn the_time_that_the_relay_was_frozen_does_not_count_as_waiting() {
    let mut scene = Scene::auto("");
    assert!(!scene.run(SECOND, &[("a", 1)]));
    scene.now += 30 * SECOND;
    assert!(!scene.run(7 * SECOND, &[]));
    assert!(scene.run(2 * SECOND, &[]));
}

#[test]
fn standbys_that_all_stay_over_a_second_behind_are_given_up_after_a_minute() {
    let mut scene = Scene::auto("");
    assert!(!scene.run(120 * SECOND, &[("a", 8), ("b", 50)]));
    assert!(!scene.run(59 * SECOND, &[("a", 15), ("b", 50)]));
    assert!(!scene.run(SECOND, &[("a", 8)]));
    assert!(!scene.run(59 * SECOND, &[("a", 15)]));
    assert!(scene.run(2 * SECOND, &[("a", 15)]));
    assert_eq!(scene.says(), GIVEN_UP);
}

#[test]
fn a_standby_that_is_gone_with_its_slot_is_forgotten() {
    let mut scene = Scene::auto("");
    scene.primary.inactive_slots.push("a".into());
    scene.run(2 * MISSED, &[]);
    assert_eq!(scene.says(), GIVEN_UP);
    scene.primary.inactive_slots.clear();
    assert!(scene.run(MISSED + SECOND, &[]));
    assert_eq!(scene.says(), None);
}

#[test]
fn a_new_leader_goes_on_from_the_last_or_from_the_slots() {
    for (inherited, has_slot, admitted) in [
        (None, false, true),
        (None, true, false),
        (Some(Waiting), false, false),
        (Some(GivenUp), true, true),
    ] {
        let mut scene = Scene::auto("");
        scene.quorum.standby_wait = inherited;
        scene.primary.inactive_slots.extend(has_slot.then(|| "a".into()));
        assert_eq!(scene.run(SECOND, &[]), admitted, "{inherited:?} {has_slot}");
    }
}

#[test]
fn a_standby_whose_position_is_hidden_is_not_waited_for_and_status_gives_the_grant() {
    for (setting, behind, admitted) in
        [("", None, true), ("a", None, true), ("2 (a, b)", Some(1), false)]
    {
        let mut scene = Scene::auto(setting);
        scene.primary.connected.push(standby("a", None));
        let others = Vec::from_iter(behind.map(|behind| ("b", behind)));
        assert_eq!(scene.run(SECOND, &others), admitted, "{setting}");
        let message = scene.quorum.trouble(scene.now).unwrap().detail.message();
        assert!(message.contains("GRANT pg_read_all_stats TO app"), "{message}");
    }
}

#[test]
fn with_no_standby_events_cause_no_look_until_the_last_is_stale() {
    let mut scene = Scene::auto("");
    assert!(scene.run(SECOND, &[]));
    let Scene { quorum, now, .. } = &mut scene;
    assert!(quorum.admits(Lsn(90_000), *now + SECOND));
    assert_eq!(quorum.next_look(*now), Some(*now + IDLE_LOOK));
    assert!(!quorum.admits(Lsn(90_000), *now + FRESH));
    assert_eq!(Quorum::new(0, None).next_look(*now), None);
}

#[test]
fn looks_are_spaced_however_many_events_wait() {
    let mut scene = Scene::auto("");
    assert!(scene.run(SECOND, &[("a", 0)]));
    let (end, mut looks) = (scene.now + SECOND, 0);
    while scene.now < end {
        let Lsn(commit) = scene.primary.end;
        assert!(!scene.quorum.admits(Lsn(commit), scene.now));
        scene.now = scene.quorum.next_look(scene.now).unwrap();
        scene.primary.end.0 += 8;
        scene.primary.connected = vec![standby("a", Some(commit + 8))];
        scene.quorum.observe(scene.primary.clone(), scene.now);
        looks += 1;
    }
    assert!((330..340).contains(&looks), "{looks}");
}
