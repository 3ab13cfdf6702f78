"""The entry point. It imports as little as it can, since builders and workers start here too."""

import gc
import sys


def main() -> None:
    if sys.argv[1:2] in (["run"], ["_worker"]):
        # Importing makes objects that stay, and collections would walk them again and again. Each of the two
        # freezes those and turns the collector on again.
        gc.disable()
    if sys.argv[1:2] in (["_builder"], ["_worker"], ["_offload"], ["_probe"], ["_verify"]):
        from agent.cli.hidden import run_child

        run_child(*sys.argv[1:])
    if sys.argv[1:] == ["_fork"]:
        from agent.host.spawning import be_fork

        be_fork()
    if sys.argv[1:2] == ["_train"]:
        from agent.demo.training import train

        train(*sys.argv[2:])
        return
    if sys.argv[1:] == ["_settings"]:
        from agent.settings.template import commented

        print(commented(), end="")
        return
    if sys.argv[1:] == ["_service"]:
        from agent.host import service

        service.host(main)
        return
    from agent.host.command_line import mend_arguments

    mend_arguments()
    if sys.argv[1:2] == ["run"]:
        from agent.host.program import use_fine_clock
        from agent.host.spawning import start_early_worker

        start_early_worker()
        use_fine_clock()
        from agent.cli.running import run_if_plain

        run_if_plain(sys.argv[2:])
    from agent.cli.app import run

    run()
