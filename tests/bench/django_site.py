"""Serves the pages of Django's admin site to a client in the same thread, until it is killed.

Given gaps.c as a shared library, it does what that program does instead, from inside a request.
"""

import ctypes
import itertools
import sys

import django
from django.conf import settings
from django.urls import path

CONTRIB = "django.contrib."
settings.configure(
    SECRET_KEY="benchmark", ALLOWED_HOSTS=["*"], ROOT_URLCONF=__name__, STATIC_URL="/static/",
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
    INSTALLED_APPS=[CONTRIB + app for app in "admin auth contenttypes sessions messages".split()],
    MIDDLEWARE=["django.middleware.security.SecurityMiddleware",
                CONTRIB + "sessions.middleware.SessionMiddleware",
                "django.middleware.common.CommonMiddleware",
                "django.middleware.csrf.CsrfViewMiddleware",
                CONTRIB + "auth.middleware.AuthenticationMiddleware",
                CONTRIB + "messages.middleware.MessageMiddleware"],
    TEMPLATES=[{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True,
                "OPTIONS": {"context_processors": [
                    "django.template.context_processors.request",
                    CONTRIB + "auth.context_processors.auth",
                    CONTRIB + "messages.context_processors.messages"]}}])
django.setup()

# These need the settings.
from django.contrib import admin  # noqa: E402
from django.contrib.auth.models import Group, User  # noqa: E402
from django.core.management import call_command  # noqa: E402
from django.test import Client  # noqa: E402

urlpatterns = [path("admin/", admin.site.urls)]
PAGES = ["", "auth/user/", "auth/user/?q=user1", "auth/user/2/change/", "auth/group/",
         "auth/group/1/change/", "auth/user/2/history/"]


def answer_with_gaps(_user):
    stolen_share = ctypes.PyDLL(sys.argv[1]).stolen_share
    stolen_share.restype = ctypes.c_double
    for line in sys.stdin:
        print(stolen_share(ctypes.c_int64(int(line))), flush=True)
    sys.exit()


def main():
    call_command("migrate", verbosity=0)
    client = Client()
    client.force_login(User.objects.create(username="admin", is_staff=True, is_superuser=True))
    User.objects.bulk_create(User(username=f"user{number}") for number in range(40))
    Group.objects.bulk_create(Group(name=f"group{number}") for number in range(10))
    if len(sys.argv) > 1:
        User.get_short_name = answer_with_gaps  # The template of each page's header calls it.
    for served, page in enumerate(itertools.cycle(PAGES)):
        assert client.get(f"/admin/{page}").status_code == 200, page
        if served == len(PAGES):
            print("ready", file=sys.stderr)


if __name__ == "__main__":
    main()
