"""The comms between the hub and the JupyterLab extension, whose end is `extension/lab/link.ts`.

Updates go to every front end over one comm that the kernel opens. Commands come in over comms
that front ends open and the kernel never sends on: ipykernel hands a comm's messages to the shell
that last sent on it, where a command (Cancel above all) would wait for the running cell.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import comm

_UPDATES = "thunderlab.updates"
_COMMANDS = "thunderlab.commands"


class ExtensionChannel:
    def __init__(self, handle: Callable[[dict[str, Any]], None]) -> None:
        self._handle = handle
        self._is_refused = self._is_accepted = False
        comm.get_comm_manager().register_target(_COMMANDS, self._accept)
        self._updates = comm.create_comm(target_name=_UPDATES)
        self._updates.on_close(self._reopen)

    def send(self, update: dict[str, Any], buffers: list[bytes]) -> None:
        if self._is_accepted or not self._is_refused:
            self._updates.send(update, buffers=buffers)

    def _accept(self, commands: Any, opening: dict[str, Any]) -> None:
        self._is_accepted = True
        commands.on_msg(lambda message: self._handle(message["content"]["data"]))

    def _reopen(self, closing: dict[str, Any]) -> None:
        """A front end without the extension, such as VS Code, closes a comm that it does not know.

        It is listed again, unannounced and under the same id, for a JupyterLab on the same kernel.
        """
        self._is_refused = True
        self._updates = comm.create_comm(
            target_name=_UPDATES, comm_id=self._updates.comm_id, primary=False
        )
        self._updates.on_close(self._reopen)
        comm.get_comm_manager().register_comm(self._updates)
