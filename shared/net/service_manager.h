/* Tells systemd that a daemon has started, so that `systemctl start` reports one that could not. */
#pragma once

/* Does nothing unless the program runs in a unit with Type=notify. */
void service_manager_notify_ready(void);
