"""The faults that fieldmodel must survive. Each row has a fault, what must hold, and what runs it.

A `Strike` is data, which `strikes.run` carries out on a real device. Any other row names its tests, which live beside
the code that they try. `make faults` runs the whole table, and nothing else. To add a fault, add a row.
"""

from typing import NamedTuple

from tests.faults.strikes import (
    Strike,
    change_the_weights_of,
    damage,
    delete,
    kill_the_builder,
    kill_the_worker,
    once_a_builder_runs,
    once_there_is,
    restart,
)


class Scenario(NamedTuple):
    fault: str
    must_hold: str
    # A test is named by its file under tests/, without `test_` and `.py`, and then by its own name, without `test_`.
    run_by: Strike | str


SCENARIOS = [
    # The device keeps answering, and rightly
    Scenario(
        "Bytes change in the live build, an earlier one and a blob",
        "No answer changes, and all are mended",
        "e2e/operating: rot_changes_no_answer_and_is_mended_from_the_store",
    ),
    Scenario(
        "A build rots while the store is away",
        "The status says so, and `update --wait` waits for the repair",
        "e2e/operating: update_finds_damage_with_the_store_away_and_waits_for_the_repair",
    ),
    Scenario(
        "Any one bit flips in one copy of the state",
        "The other copy is used",
        "state/state: no_flipped_bit_in_one_copy_loses_the_state",
    ),
    Scenario(
        "A bit flips in the format number of one copy of the state",
        "The daemon starts",
        Strike((damage("state.json", b'"format":1', b'"format":3'), restart)),
    ),
    Scenario(
        "The disk is full or read-only at a start",
        "Every engine starts",
        "system/disks: starting_needs_no_room_on_the_disk",
    ),
    Scenario(
        "The disk is full at a rollback",
        "The rollback outlives a restart",
        "system/disks: a_full_disk_fails_the_update_and_nothing_else",
    ),
    Scenario(
        "The scratch folder is deleted",
        "The next worker starts",
        Strike((delete("scratch"), kill_the_worker), logs="Starting another"),
    ),
    Scenario(
        "The lock file is deleted",
        "A second daemon is still refused",
        "state/state: a_folder_is_refused_if_it_is_in_use_or_holds_someone_elses_files",
    ),
    Scenario(
        "The previous build is damaged",
        "Probation can still roll back",
        "system/probation: a_damaged_previous_build_is_made_again_so_that_probation_can_roll_back",
    ),
    Scenario(
        "An earlier build is damaged, with room for one worker",
        "It is repaired all the same",
        "update/updater: with_room_for_one_worker_a_repair_is_proved_while_the_live_worker_is_stopped",
    ),
    Scenario(
        "Every build is damaged, the worker dies, and so do two builders",
        "Callers wait, and none is refused",
        Strike(
            (damage("builds/*/litert/0.tflite"), kill_the_worker, kill_the_builder, kill_the_builder),
            versions=2,
            logs="the builder was killed",
            slow=True,
        ),
    ),
    Scenario(
        "A worker is killed while it starts, and a release is waiting",
        "It is started again before anything is downloaded",
        "update/policy: a_worker_that_fails_to_start_is_tried_again_before_anything_is_downloaded",
    ),
    Scenario(
        "Repairs have long been failing when the last worker is lost",
        "They are tried again at once",
        "update/policy: a_stranded_model_forgets_its_long_waits_and_its_callers_wait_through_a_few_failures",
    ),
    Scenario(
        "The blobs are deleted during a build",
        "The release is not rejected",
        Strike((once_a_builder_runs, delete("blobs")), during_an_update=True, logs="will be tried again"),
    ),
    Scenario(
        "The weights change during a build",
        "The build is neither served nor held against the release",
        Strike((once_a_builder_runs, change_the_weights_of(2)), during_an_update=True, logs="changed while"),
    ),
    Scenario(
        "A build's cases rot before it is sealed",
        "The release is not rejected",
        Strike(
            (once_there_is("work/*/out/build/build.json"), damage("work/*/out/build/cases/*")),
            during_an_update=True,
            logs="built once more",
            slow=True,
        ),
    ),
    Scenario(
        "A blob changes between its download and its build",
        "It is not built",
        "install/damage: a_blob_that_has_changed_since_its_download_is_not_built",
    ),
    Scenario(
        "The live build is damaged, and a newer one is whole",
        "That one answers, with no build",
        "update/policy: a_newer_build_that_is_whole_answers_before_a_damaged_one_is_made_again",
    ),
    Scenario(
        "A builder's own files are damaged",
        "Its failure is doubted",
        "install/damage: a_builders_failure_is_doubted_if_it_may_have_read_damage",
    ),
    Scenario(
        "A build changes while it is proved",
        "It is not sealed",
        "install/damage: a_build_that_changes_while_it_is_proved_is_not_used",
    ),
    Scenario(
        "The device falls back, and one kept version is withdrawn",
        "It takes the other",
        "update/policy: a_withdrawn_version_is_not_started_while_a_better_one_is_here",
    ),
    Scenario(
        "Workers on probation are killed from outside",
        "The release is not rejected",
        "update/probation_monitor: deaths_that_nothing_explains_roll_back",
    ),
    Scenario(
        "One request's workers are killed again and again",
        "The release is not rejected",
        "update/probation_monitor: a_request_whose_workers_are_killed_or_run_out_of_memory_is_not_held_against_the_version",  # noqa: E501
    ),
    Scenario(
        "Two models that share a blob are installed together",
        "Both get it, from one download",
        "store/blobs: installs_that_share_blobs_download_each_once",
    ),
    Scenario(
        "A shadow trial gets no traffic",
        "It ends",
        "shadow/shadow_terms: by_default_a_device_with_no_traffic_leaves_its_trial_after_a_day",
    ),
    # A slow or lying link holds up nothing
    Scenario("A server drips one byte at a time", "It is given up", "store/transfer: a_server_that_drips_is_given_up"),
    Scenario(
        "An operator brings a stick while the link drips",
        "The stick goes first",
        "e2e/operating: a_stick_goes_before_a_poll_or_a_download_that_drips",
    ),
    Scenario(
        "An upload takes longer than the timeout",
        "It fails only if it stalls",
        "store/cloud: an_upload_may_take_as_long_as_it_moves",
    ),
    Scenario(
        "A server ignores a range with no end, as Azure does",
        "Downloads resume",
        "store/transfer: a_download_resumes_through_drops_and_restarts",
    ),
    Scenario(
        "A server ignores every range",
        "What it sends again counts against the rate limit",
        "store/transfer: a_server_that_ignores_range_still_serves",
    ),
    Scenario(
        "A cache holds a web server's timestamp",
        "It is told to ask again",
        "store/transfer: caches_are_told_to_ask_again_only_for_what_changes",
    ),
    Scenario(
        "A cache holds a bucket's timestamp",
        "It is told to ask again",
        "store/cloud: caches_are_told_to_ask_again_only_for_what_changes",
    ),
    Scenario(
        "The channel is mistyped, or the store has long been silent",
        "`status`, `doctor`, `fleet` and `update --wait` say so",
        "e2e/operating: a_mistyped_channel_and_a_store_that_has_long_been_quiet_are_shown_everywhere",
    ),
    Scenario(
        "A device sees a frozen copy of the store",
        "The fleet view names it",
        "fleet/overview: a_device_whose_polls_bring_an_old_copy_of_the_store_is_shown",
    ),
    # The store does not go backwards
    Scenario(
        "The store is restored from a backup",
        "Nothing is signed until it is recovered",
        "publisher/memory: every_change_is_refused_until_the_store_is_recovered",
    ),
    Scenario(
        "A restored store is verified or exported", "Both fail", "publisher/memory: verify_and_export_notice_it_too"
    ),
    Scenario(
        "A device gets a new root file for the same keys",
        "It still refuses an old store",
        "store/trust: a_new_root_file_does_not_let_an_old_store_back_in",
    ),
    Scenario(
        "A prune deletes what a publish is reusing",
        "The release is whole",
        "publisher/pruning: a_publish_outlives_a_prune_that_deletes_what_it_has_uploaded",
    ),
    Scenario(
        "An old file has just fallen out of use",
        "It gets the whole grace",
        "publisher/pruning: the_grace_counts_from_when_a_file_fell_out_of_use",
    ),
    Scenario(
        "The reply to a rollback's write is lost",
        "One release is withdrawn",
        "publisher/maintenance: a_change_whose_reply_was_lost_is_made_once_even_if_another_follows_it",
    ),
    Scenario(
        "A server ignores conditional writes",
        "It is refused",
        "store/cloud: a_server_that_ignores_a_condition_is_refused",
    ),
    Scenario(
        "The history of roots has a gap",
        "`store init` refuses it",
        "publisher/maintenance: init_refuses_a_history_of_roots_with_a_gap",
    ),
    Scenario(
        "The publisher's clock says 1970",
        "Nothing is signed",
        "publisher/maintenance: nothing_is_signed_by_a_clock_that_reads_1970",
    ),
    # A rollout moves only on evidence
    Scenario(
        "A candidate has served no request",
        "The rollout holds",
        "fleet/health: by_default_it_takes_requests_an_hour_and_three_devices_unless_the_share_has_fewer",
    ),
    Scenario(
        "Reports are made up, edited or signed by another key",
        "They move nothing",
        "publisher/rollouts: only_an_accepted_devices_own_word_counts",
    ),
    Scenario(
        "Devices report before they are accepted",
        "They are shown as pending",
        "publisher/rollouts: devices_are_accepted_singly_or_in_bulk_and_can_be_revoked",
    ),
    Scenario(
        "A bucket has names that cannot be parsed",
        "Every report is listed",
        "store/cloud: a_name_that_cannot_be_parsed_hides_no_report",
    ),
    # Nothing leaks
    Scenario(
        "A model's error quotes a caller's input",
        "No reason, log or report has it",
        "e2e/rejections: a_callers_input_is_in_no_reason_log_or_report",
    ),
    Scenario("A store's URL holds a secret", "It is never shown", "store/urls: a_secret_is_in_nothing_that_is_shown"),
    Scenario(
        "Such a URL is in the wrong place in a command",
        "It is not shown",
        "cli/options: a_word_that_the_parser_refuses_is_shown_without_its_secret",
    ),
    Scenario(
        "The state folder was readable by everyone",
        "It is made private",
        "state/state: other_users_can_read_nothing_in_it_even_if_they_could_before",
    ),
    Scenario(
        "A builder reads others' weights, empties a file or sends datagrams",
        "It cannot",
        "system/confinement: a_definition_cannot_leave_its_folder",
    ),
    Scenario(
        "A GPU's worker opens a socket for datagrams",
        "It cannot",
        "engines/gpus: only_a_gpu_worker_may_do_what_cuda_needs",
    ),
    Scenario(
        "A builder keeps writing",
        "It is stopped before the disk is full",
        "system/disks: a_builder_that_keeps_writing_is_stopped_before_the_disk_is_full",
    ),
    Scenario(
        "A model's hook keeps writing, in one file, a nameless one or countless empty ones",
        "Its worker is replaced before the disk is full, and the room comes back",
        "system/disks: a_worker_that_keeps_writing_is_replaced_before_the_disk_is_full",
    ),
    # Memory follows the job
    Scenario(
        "Huge pictures and gzipped JSON reach a device with 512 MB",
        "They are refused, and nothing is killed",
        "system/memory: what_does_not_fit_is_refused_and_nothing_is_killed",
    ),
    Scenario(
        "Hundreds of gRPC connections lie idle",
        "Others are served",
        "frontends/grpc: many_idle_connections_lock_nobody_out",
    ),
    Scenario(
        "Idle gRPC connections fill the limit",
        "The one that has been idle longest makes room",
        "frontends/grpc_server: the_longest_idle_connection_makes_room",
    ),
    Scenario(
        "A gRPC client floods its connection with resets, pings or headers",
        "Others are served, and nothing is left behind",
        "frontends/grpc_server: a_flood_leaves_nothing_behind_and_others_are_answered",
    ),
    Scenario(
        "Silent gRPC streams fill the limit on calls",
        "The one that has been idle longest makes room",
        "frontends/grpc: idle_streams_and_calls_whose_message_never_comes_make_room",
    ),
    Scenario(
        "A large tensor comes as JSON, gRPC or binary HTTP",
        "It takes at most three times its size",
        "system/memory: a_request_takes_at_most_three_times_its_tensors",
    ),
    Scenario(
        "A request is one giant Example",
        "It is held three times, which is the least that TensorFlow allows",
        "system/memory: one_giant_string_is_held_three_times_and_no_more",
    ),
    Scenario(
        "One row holds very many strings",
        "It takes at most three times the array that the engine is given",
        "system/memory: strings_in_one_row_take_at_most_three_times_the_array_that_tensorflow_is_given",
    ),
    Scenario(
        "There is no room for the engine's copy of a string",
        "The request is refused before the engine runs",
        "worker/strings: a_string_is_refused_if_the_engines_copy_would_not_fit",
    ),
    # It agrees with the services' own docs
    Scenario(
        "The login is gcloud's, for a user",
        "It is taken",
        "store/logins: the_login_that_gcloud_writes_for_a_user_is_taken",
    ),
    Scenario(
        "A connection string has a SAS or an EndpointSuffix",
        "Its own account and cloud are used",
        "store/logins: a_connection_string_names_its_own_account_and_cloud",
    ),
    Scenario(
        "There are logins in a file and in the environment",
        "The file's is sent alone",
        "store/cloud: a_files_login_is_sent_without_the_environments_token",
    ),
    Scenario(
        "`no_proxy` names a region's host",
        "No proxy is used",
        "store/logins: no_proxy_is_matched_against_the_regions_own_host",
    ),
    Scenario(
        "A bucket's certificate is self-signed",
        "It is trusted as `ca_file`, and no other is",
        "store/cloud: a_self_signed_certificate_is_trusted_and_no_other",
    ),
    Scenario(
        "A real web server's certificate is self-signed",
        "It is trusted as `ca_file`",
        "system/stores: a_self_signed_certificate_is_trusted",
    ),
    Scenario(
        "A proxy is set on a cloud machine",
        "It never sees the machine's identity",
        "store/cloud: a_machine_asks_for_its_identity_without_the_proxy",
    ),
    Scenario(
        "TensorFlow Serving's JSON has an empty list",
        "It is read as that server reads it",
        "frontends/tfserving_rest: an_empty_list_is_a_column_with_no_rows_or_a_feature_of_any_kind",
    ),
    Scenario(
        "A feature is true or false", "It is 1 or 0", "frontends/tfserving_rest: true_and_false_are_features_of_1_and_0"
    ),
    Scenario(
        "A string ends in NUL",
        "It keeps it, by every way in and out",
        "frontends/trailing_nul: a_string_keeps_the_nul_at_its_end",
    ),
    Scenario(
        "A bulk job's string ends in NUL",
        "It keeps it, or the job says that the file cannot",
        "frontends/trailing_nul: a_bulk_job_keeps_it_or_says_that_its_file_cannot",
    ),
    Scenario(
        "Triton's classification is asked for",
        "It ranks as Triton does",
        "frontends/inference_rest: a_classification_ranks_all_of_each_rows_values_as_triton_does",
    ),
    Scenario(
        "A request is raw binary",
        "Its shape follows from its size",
        "frontends/inference_rest: a_raw_binary_request_takes_its_shape_from_its_size",
    ),
    Scenario(
        "An engine fails by itself, as a GPU may",
        "The caller is not blamed",
        "engines/gpus: an_engines_own_failure_is_not_the_callers_fault",
    ),
    Scenario(
        "ONNX Runtime splits a graph",
        "TensorRT has no profile to refuse",
        "engines/gpus: tensorrt_gets_no_profile_that_a_split_graph_would_refuse",
    ),
    # Nothing is left out or switched on unasked
    Scenario(
        "A Spark job's folder has empty files, and names that start with _",
        "Each has a row",
        "system/spark: a_folder_gives_a_row_for_every_file_that_is_not_hidden",
    ),
    Scenario(
        "Several files' answers go into one array",
        "Each row's file is named",
        "bulk/arrays: an_array_of_several_files_answers_comes_with_their_names",
    ),
    Scenario(
        "`doctor` meets a stopped service whose socket would start it",
        "It does not call",
        "doctor/stopped_service: the_socket_of_a_stopped_service_is_not_called",
    ),
    Scenario(
        "A stopped or disabled service meets `doctor` or a change of package",
        "It stays so",
        "system/shipped: the_life_of_a_device_under_systemd",
    ),
]


def node_id(run_by):
    file, name = run_by.split(": ")
    return f"tests/{file.replace('/', '/test_')}.py::test_{name}"


def strikes(*, slow):
    """By their faults."""
    return {row.fault: row.run_by for row in SCENARIOS if isinstance(row.run_by, Strike) and row.run_by.slow == slow}


NAMED_TESTS = [node_id(row.run_by) for row in SCENARIOS if isinstance(row.run_by, str)]
