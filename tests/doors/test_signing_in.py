import pytest
from fastapi import HTTPException
from playwright.async_api import expect
from starlette.responses import HTMLResponse

from callboard import CallboardError
from callboard.web import Caller, create_app
from tests.doors.browser import chromium
from tests.doors.clients import Chat
from tests.doors.shop import shop
from tests.web.served import serving


@pytest.mark.parametrize("is_async", [False, True])
async def test_your_own_sign_in(api_for, paid, is_async, caplog):
    def sign_in(request):
        match name := request.cookies.get("who"):
            case "banned":
                raise HTTPException(403, "Banned.")
            case "broken":
                return True
        return name and Caller(name, ["approver"] if name == "boss" else ["user"])

    async def later(request):
        return sign_in(request)

    api = await api_for(shop(paid.append, confirm=None), authenticate=later if is_async else sign_in)

    async def status(name, route="me", **headers):
        return (
            await api.send("GET", route, headers | ({"cookie": f"who={name}"} if name else {}))
        ).status_code

    assert [await status(name) for name in (None, "banned", "broken", "a/b")] == [401, 403, 500, 500]
    assert "must give a Caller or None" in caplog.text
    api.headers = {"cookie": "who=kim"}
    assert (await api.say("note a"))["output"] == "Result: kim: a"
    run = await api.say("refund B2")
    assert [await status("lee", f"runs/{run['id']}"), await status("kim", "inbox")] == [404, 403]
    assert await status("kim", origin="http://other.test") == 403
    api.headers = {"cookie": "who=boss"}
    await api.post(f"requests/{(await api.get('inbox'))['items'][0]['id']}/answer", value=True)
    await api.to_rest(run["id"])
    assert paid == ["B2"]


async def test_guests_are_private_limited_and_outlast_a_restart(api_for):
    api = await api_for(shop(print), guests=True, guest_messages_per_minute=4)
    one, other = [(await api.http.post(f"{api.url}/chat/guests")).json() for _ in range(2)]
    assert await Chat(api, one["token"]).say("note a") == f"Result: {one['name']}: a"

    async def get(api, token, route="runs"):
        return await api.send("GET", route, {"authorization": f"Bearer {token}"})

    forged = f"{one['token'].partition('.')[0]}.{other['token'].partition('.')[2]}"
    assert [(await get(api, token)).status_code for token in (forged, "x.y", "x")] == [401] * 3
    assert (await api.send("GET", "runs")).status_code == 401
    assert (await get(api, one["token"], "inbox")).status_code == 403
    posts = [api.send("POST", "runs", {"authorization": f"Bearer {one['token']}"}) for _ in range(6)]
    assert [(await post).status_code for post in posts][::5] == [422, 429]
    assert (await get(api, other["token"])).json()["items"] == []
    assert 429 in {(await api.http.post(f"{api.url}/chat/guests")).status_code for _ in range(25)}
    assert len((await get(await api_for(shop(print), guests=True), one["token"])).json()["items"]) == 1
    closed = await api_for(shop(print), tokens=True)
    assert (await get(closed, one["token"])).status_code == 401
    assert (await api.http.post(f"{closed.url}/chat/guests")).status_code == 401


async def test_a_guest_chats_in_a_frame_of_a_listed_site_only(api_for, paid):
    async def site(scope, receive, send):
        if scope["type"] == "http":
            await HTMLResponse(f'<iframe src="{api.url}/chat" width=380 height=560>')(scope, receive, send)

    async with serving(site) as listed, serving(site) as unlisted, chromium() as browser:
        api = await api_for(shop(paid.append), guests=True, embed=[listed])
        page = await browser.new_page(locale="en-GB")
        await page.goto(listed)
        frame = page.frame_locator("iframe")
        await frame.get_by_label("Message").fill("refund A1")
        await frame.get_by_label("Message").press("Enter")
        await expect(frame.get_by_role("log")).to_contain_text("Refund order A1?")
        await page.reload()
        await expect(frame.get_by_role("log")).to_contain_text("Refund order A1?")
        await frame.get_by_label("Message").fill("yes")
        await frame.get_by_label("Message").press("Enter")
        await expect(frame.get_by_role("log")).to_contain_text("Result: 已退款 A1")
        async with page.expect_console_message(lambda message: "frame-ancestors" in message.text):
            await page.goto(unlisted)
    assert paid == ["A1"]


async def test_nobody_approves_what_they_began_under_another_name(api_for):
    api = await api_for(shop(print, confirm=None), authenticate=lambda _: Caller("kim", ["user", "approver"]))
    await Chat(api, user="alias").say("refund B2")
    assert [request["can_answer"] for request in (await api.get("inbox"))["items"]] == [False]


@pytest.mark.parametrize("site", ["*", "shop.example", "https://shop.example/a", "https://a; script-src *"])
def test_only_sites_can_embed(runner_for, site):
    with pytest.raises(CallboardError, match="is not a site"):
        create_app(runner_for(shop(print)), embed=[site])
